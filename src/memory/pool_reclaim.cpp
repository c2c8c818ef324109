// A pool's memory as a whole: finding more when it runs short, and giving it back.
#include <fmt/format.h>

#include <algorithm>
#include <tonnage/error.hpp>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/tenant.hpp>
#include <tonnage/interop/text.hpp>

#include "memory/deferred.hpp"
#include "memory/pool.hpp"

namespace tonnage::memory {
namespace {

using detail::Fence;
using detail::Fences;
using detail::format_bytes;

/// Other threads may free more, or take back what was called in, while this one waits.
constexpr int max_waits = 16;

}  // namespace

void PagePool::reclaiming(std::size_t size, const Attempt& attempt) {
  const bool has_queued_work = device_ != Device::cpu();
  if (has_queued_work) {
    detail::backend();  // Throws after a fork, when the locks may be held for good.
    release_some_finished();
  }
  do {
    Lock lock(mutex_);
    if (!large().pages->could_ever_hold(size)) {
      continue;
    }
    if (attempt(lock) == 0) {
      return;
    }
    lock.unlock();
    if (has_queued_work) {
      release_all_finished();
    }
    for (int waits = 0; waits <= max_waits; ++waits) {
      lock.lock();
      const bool is_pending = !call_in_all().empty();
      if (try_moving_pages(attempt, lock)) {
        return;
      }
      lock.unlock();
      if (!has_queued_work || (waits != 0 && !is_pending)) {
        break;
      }
      wait_for_streams();
    }
  } while (trim_other_pools(size) || ask_callback(size));
  fail(size);
}

/// Unmaps idle pages, no more than are missing, so that they can be mapped where they are needed.
bool PagePool::try_moving_pages(const Attempt& attempt, Lock& lock) {
  while (const std::size_t missing = attempt(lock)) {
    call_in_all();  // The attempt may have shelved idle ranges.
    if (!release(missing, lock)) {
      return false;
    }
  }
  return true;
}

Fences PagePool::call_in_all() const {
  Fences fences;
  for (Arena& arena : arenas_) {
    const Fences more = arena.shelves.call_in_all();
    fences.insert(fences.end(), more.begin(), more.end());
  }
  return fences;
}

/// Large blocks' pages go first. Returns whether there were any to give back.
bool PagePool::release(std::size_t goal, Lock& lock) {
  for (Arena* const arena : {&large(), &arena_for(1)}) {
    if (arena->pages->release(arena->idle, goal, lock)) {
      return true;
    }
  }
  return false;
}

void PagePool::wait_for_streams() {
  wait_and_release();
  Lock lock(mutex_);
  Fences fences = call_in_all();
  lock.unlock();
  for (Fence& fence : fences) {
    fence.wait();
  }
}

/// Returns whether they gave any memory back.
bool PagePool::trim_other_pools(std::size_t size) {
  if (!device_.is_cuda() || usage().live_bytes + size > limit().value_or(SIZE_MAX)) {
    return false;
  }
  const auto of_others = [&] {
    return detail::reserved_by_pools(device_) - ledger_.reserved_bytes;
  };
  const std::size_t before = of_others();
  if (before != 0) {
    detail::trim_pools(device_);
  }
  return of_others() < before;
}

bool PagePool::ask_callback(std::size_t size) {
  thread_local bool is_asking = false;
  Lock lock(mutex_);
  const auto callback = callback_;
  lock.unlock();
  if (!callback || is_asking) {
    return false;
  }
  is_asking = true;
  const detail::OnExit reset([] { is_asking = false; });
  return callback(size);
}

void PagePool::fail(std::size_t size) const {
  const PoolUsage now = usage();
  std::string message =
      fmt::format("{}: can't allocate {}: {} in use, {} cached", device_.name(), format_bytes(size),
                  format_bytes(now.live_bytes), format_bytes(now.reserved_bytes - now.live_bytes));
  if (device_.is_cuda()) {
    message +=
        fmt::format(", {} free", format_bytes(detail::backend().free_bytes(device_.index())));
  }
  const Lock lock(mutex_);
  if (ledger_.limit != SIZE_MAX) {
    message += fmt::format("; the pool's limit is {}", format_bytes(ledger_.limit));
  } else if (!device_.is_cuda()) {
    message += "; the system won't give that much more";
  }
  Fences fences = call_in_all();
  if (std::any_of(fences.begin(), fences.end(), std::mem_fn(&Fence::is_unmarked))) {
    message += "; a stream that is being captured keeps its cache, so trim before a capture";
  }
  throw OutOfMemoryError(message);
}

void PagePool::release_segments_beyond_cap(Lock& lock) {
  while (idle_bytes() > max_cached_bytes_ && release(idle_bytes() - max_cached_bytes_, lock)) {
  }
}

/// The arena with more to give goes first, so that neither crowds the other out of the cache.
void PagePool::release_host_pages_beyond_caps(Lock& lock) {
  while (true) {
    const std::size_t in_small = arenas_[0].pages->queued_bytes();
    const std::size_t in_large = large().pages->queued_bytes();
    const std::size_t allowed = idle_bytes() > max_cached_bytes_ ? 0 : max_unused_bytes_;
    if (in_small + in_large <= allowed) {
      return;
    }
    Arena& arena = in_small > in_large ? arenas_[0] : large();
    arena.pages->release_oldest(arena.idle, lock);
  }
}

void PagePool::trim() {
  if (device_ != Device::cpu()) {
    wait_for_streams();
  }
  Lock lock(mutex_);
  call_in_all();
  for (Arena& arena : arenas_) {
    arena.pages->release(arena.idle, SIZE_MAX, lock);
  }
}

/// Blocks that were never freed keep their pages.
void PagePool::destroy(PagePool* pool) noexcept {
  detail::attempt([&] {
    if (pool->device_ != Device::cpu()) {
      detail::backend();  // Throws after a fork, when the locks may be held for good.
    }
    release_after(pool->call_in_all(), [pool] {
      const std::unique_ptr<PagePool> owner(pool);
      Lock lock(pool->mutex_);
      for (Arena& arena : pool->arenas_) {
        arena.shelves.make_all_idle();
        arena.pages->release(arena.idle, SIZE_MAX, lock);
      }
    });
  });
}

PoolUsage PagePool::usage() const {
  if (device_ != Device::cpu()) {
    release_all_finished();
  }
  const Lock lock(mutex_);
  std::size_t free = 0;
  for (Arena& arena : arenas_) {
    free += arena.idle.bytes() + arena.shelves.bytes();
  }
  // Shelves are read one by one, so a block that moves between two may be counted twice.
  return {ledger_.usable_bytes - std::min(free, ledger_.usable_bytes), ledger_.reserved_bytes,
          ledger_.peak_reserved_bytes, ledger_.maps, ledger_.unmaps};
}

void PagePool::set_limit(std::optional<std::size_t> bytes) {
  const Lock lock(mutex_);
  ledger_.limit = bytes.value_or(SIZE_MAX);
}

std::optional<std::size_t> PagePool::limit() const {
  const Lock lock(mutex_);
  return ledger_.limit != SIZE_MAX ? std::optional(ledger_.limit) : std::nullopt;
}

void PagePool::set_out_of_memory_callback(std::function<bool(std::size_t)> callback) {
  const Lock lock(mutex_);
  callback_.swap(callback);  // The old one is destroyed after the lock.
}

}  // namespace tonnage::memory
