// Each device's default pool and default allocator. Nothing here is ever destroyed, so that
// global storages can be freed during exit.
#include "memory/defaults.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/error.hpp>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/tools.hpp>

#include "core/fork.hpp"
#include "memory/page_sources.hpp"
#include "memory/pool.hpp"

namespace tonnage {
namespace {

using memory::PagePool;

/// Enough that a loop over a block of 64 MiB and some small ones keeps its pages, and little enough
/// that dropping a model gives its memory back.
constexpr std::size_t max_unused_host_bytes = 80 * detail::mib;

/// Null until the default pinned pool is made.
std::atomic<const Pool*> made_pinned_pool = nullptr;

/// Of all threads. While it is 0, no call needs to look at its thread's list.
std::atomic<std::size_t> entered_count = 0;

std::vector<std::shared_ptr<Allocator>>& entered_here() {
  thread_local std::vector<std::shared_ptr<Allocator>> allocators;
  return allocators;
}

class Defaults {
 public:
  const std::shared_ptr<PagePool>& pool(Device device) {
    if (!has_pool_) {
      const std::lock_guard lock(mutex_);
      if (!pool_) {
        auto made = PagePool::create(device, {}, memory::pages_for(device), max_unused_host_bytes);
        memory::list_pool(made);
        pool_ = std::move(made);
        has_pool_ = true;
        if (device == Device::pinned()) {
          made_pinned_pool = pool_.get();
        }
      }
    }
    return pool_;
  }

  std::shared_ptr<Allocator> replacement() {
    if (!is_replaced_) {
      return nullptr;
    }
    const std::lock_guard lock(mutex_);
    return replacement_;
  }

  void replace(std::shared_ptr<Allocator> allocator) {
    const std::lock_guard lock(mutex_);
    replacement_.swap(allocator);  // The old one is destroyed after the lock.
    is_replaced_ = replacement_ != nullptr;
  }

  std::mutex& mutex() { return mutex_; }

 private:
  std::atomic<bool> has_pool_ = false;
  std::atomic<bool> is_replaced_ = false;
  std::mutex mutex_;
  std::shared_ptr<PagePool> pool_;
  std::shared_ptr<Allocator> replacement_;
};

/// Its locks are taken around a fork, so that the child finds them free.
Defaults& host_defaults() {
  static Defaults* instance = nullptr;
  static std::mutex* pool_mutex = nullptr;
  [[maybe_unused]] static const auto handlers = [] {
    auto made = std::make_unique<Defaults>();
    pool_mutex = &made->pool(Device::cpu())->mutex();
    instance = made.release();
    const auto lock = [] { std::lock(instance->mutex(), *pool_mutex); };
    const auto unlock = [] {
      instance->mutex().unlock();
      pool_mutex->unlock();
    };
    return detail::ForkHandlers(lock, unlock, unlock);
  }();
  return *instance;
}

/// A GPU has its index.
Defaults& defaults(Device device) {
  if (device == Device::cpu()) {
    return host_defaults();
  }
  static auto* const pinned_then_gpus =
      new std::vector<Defaults>(1 + detail::backend().device_count());
  return pinned_then_gpus->at(1 + device.index());
}

}  // namespace

std::shared_ptr<Pool> default_pool(Device device) {
  device = detail::resolve(device);
  return defaults(device).pool(device);
}

std::shared_ptr<Allocator> default_allocator(Device device) {
  const auto entered = memory::entered_allocator(detail::resolve(device));
  return entered ? entered : memory::scratch_allocator(device);
}

std::shared_ptr<Allocator> memory::scratch_allocator(Device device) {
  device = detail::resolve(device);
  const auto replacement = defaults(device).replacement();
  return replacement ? replacement : default_pool(device);
}

std::shared_ptr<Allocator> memory::borrow_default_allocator(Device device) {
  device = detail::resolve(device);
  if (auto entered = entered_allocator(device)) {
    return entered;
  }
  Defaults& entry = defaults(device);
  if (auto replacement = entry.replacement()) {
    return replacement;
  }
  return {std::shared_ptr<void>(), entry.pool(device).get()};
}

void memory::enter_allocator(std::shared_ptr<Allocator> allocator) {
  entered_here().push_back(std::move(allocator));
  ++entered_count;
}

bool memory::leave_allocator(const Allocator& allocator) noexcept {
  auto& entered = entered_here();
  const auto last = std::find_if(entered.rbegin(), entered.rend(),
                                 [&](const auto& each) { return each.get() == &allocator; });
  if (last == entered.rend()) {
    return false;
  }
  entered.erase(std::prev(last.base()));
  --entered_count;
  return true;
}

std::shared_ptr<Allocator> memory::entered_allocator(Device device) {
  if (entered_count == 0) {
    return nullptr;
  }
  const auto& entered = entered_here();
  const auto last = std::find_if(entered.rbegin(), entered.rend(),
                                 [&](const auto& each) { return each->device() == device; });
  return last != entered.rend() ? *last : nullptr;
}

std::size_t memory::live_pinned_bytes() {
  std::size_t bytes = 0;
  if (const Pool* const pool = made_pinned_pool) {
    detail::attempt([&] { bytes = pool->usage().live_bytes; });  // A forked child can't ask.
  }
  return bytes;
}

void set_default_allocator(Device device, std::shared_ptr<Allocator> allocator) {
  device = detail::resolve(device);
  if (allocator && detail::resolve(allocator->device()) != device) {
    throw ValueError(fmt::format("an allocator for {} can't be the default for {}",
                                 allocator->device().name(), device.name()));
  }
  defaults(device).replace(std::move(allocator));
}

}  // namespace tonnage

std::shared_ptr<tonnage::Pool> tonnage::detail::unbacked_host_pool(const PoolOptions& options) {
  constexpr std::size_t largest_block = std::size_t{1} << 40;
  return memory::PagePool::create(Device::cpu(), options, memory::host_pages(largest_block));
}
