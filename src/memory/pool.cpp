// A pool's blocks: where they are placed, how they grow, and where they go when freed.
#include "memory/pool.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/error.hpp>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/sizes.hpp>

#include "memory/defaults.hpp"
#include "memory/deferred.hpp"
#include "memory/growth.hpp"
#include "memory/page_sources.hpp"

namespace tonnage {

std::shared_ptr<Pool> Pool::create(Device device, const PoolOptions& options) {
  device = detail::resolve(device);
  auto pool = memory::PagePool::create(device, options, memory::pages_for(device));
  memory::list_pool(pool);
  return pool;
}

namespace memory {
namespace {

using detail::Fence;
using detail::Fences;
using detail::state_of;

/// On average, a request looks at this many free ranges for neighbours to join.
constexpr std::size_t ranges_searched = 64;

/// A shelf's ranges, off the shelf for a while so that its lock is not held over slow calls.
/// Without a shelf they are the idle ones.
class OwnRanges : detail::Immovable {
 public:
  OwnRanges(Shelf* shelf, FreeRanges& idle) : shelf_(shelf), idle_(idle) {
    if (shelf != nullptr) {
      Shelves::unload(*shelf, unloaded_);
    }
  }

  ~OwnRanges() {
    if (shelf_ != nullptr) {
      detail::attempt([&] { Shelves::reload(*shelf_, unloaded_); });
    }
  }

  FreeRanges& get() { return shelf_ != nullptr ? unloaded_ : idle_; }

 private:
  Shelf* shelf_;
  FreeRanges& idle_;
  FreeRanges unloaded_;
};

}  // namespace

PagePool::PagePool(Device device, const PoolOptions& options, const PageSource& source,
                   std::size_t max_unused_bytes)
    : device_(device),
      alignment_(device.is_cuda() ? 512 : 64),  // A texture needs 512.
      max_cached_bytes_(device.is_cuda() ? SIZE_MAX : options.max_cached_bytes),
      max_unused_bytes_(max_unused_bytes),
      legacy_(device.is_cuda() ? Stream::legacy(device) : Stream()),
      arenas_{Arena(source(ledger_)), Arena(source(ledger_))} {
  ledger_.limit = options.limit.value_or(SIZE_MAX);
}

std::shared_ptr<PagePool> PagePool::create(Device device, const PoolOptions& options,
                                           const PageSource& source, std::size_t max_unused_bytes) {
  return {new PagePool(device, options, source, max_unused_bytes), &destroy};
}

const Stream& PagePool::order_on(const Stream& given) const {
  return given && device_ != Device::cpu() ? given : legacy_;  // NOLINT(*-from-parameter)
}

inline bool PagePool::takes_work(const detail::StreamState& stream) const {
  return stream.ref.device == device_.index() && stream.accepts_work() && !stream.capturing();
}

std::byte* PagePool::take_from_shelf(std::size_t bytes, const Stream& stream) {
  const std::size_t size = rounded(bytes);
  const detail::StreamState& state = state_of(stream);
  const Arena& arena = arena_for(size);
  Shelf* const shelf = arena.shelves.hint(state.id);
  return shelf != nullptr && takes_work(state)
             ? shelf->take(state.id, size, arena.pages->frontier())
             : nullptr;
}

void* PagePool::allocate(std::size_t bytes, const Stream& given) {
  const Stream& stream = order_on(given);
  std::byte* const data = device_.is_cuda() ? take_from_shelf(bytes, stream) : nullptr;
  return data != nullptr ? data : refill(rounded(bytes), stream);
}

void PagePool::check_stream(const Stream& stream) const {
  if (detail::native(stream).device != device_.index()) {
    throw ValueError(fmt::format("the stream belongs to {}, but the pool to {}",
                                 stream.device().name(), device_.name()));
  }
}

std::byte* PagePool::refill(std::size_t size, const Stream& stream) {
  const bool has_shelf = device_.is_cuda();
  if (has_shelf) {
    check_stream(stream);
  }
  Special special;
  if (detail::capturing(stream)) {
    if (has_shelf) {
      return allocate_for(memory_of_capture(stream), size, stream);
    }
    special.graphs.push_back(Fence::of_graph(stream));
  }
  std::byte* data = nullptr;
  Arena& arena = arena_for(size);
  reclaiming(size, [&](Lock& lock) {
    if (const Range found = arena.idle.best_fit(size);
        device_ == Device::pinned() && (!found || arena.pages->should_spare(found, size))) {
      release_segments_beyond_cap(lock);
    }
    const std::size_t missing = place(size, has_shelf ? &arena.shelves.of(stream) : nullptr, data);
    if (missing == 0 && !special.graphs.empty()) {
      make_special(data) = special;
    }
    return missing;
  });
  return data;
}

std::size_t PagePool::place(std::size_t size, Shelf* shelf, std::byte*& data) {
  auto& [pages, idle, shelves, unsearched] = arena_for(size);
  OwnRanges ranges(shelf, idle);
  FreeRanges& own = ranges.get();
  if (!own.best_fit(size)) {
    if (!idle.best_fit(size)) {
      shelves.call_in(size, shelf);
    }
    if (shelf != nullptr) {
      if (const Range found = idle.best_fit(size, pages->frontier())) {
        // With one stream, whole ranges make the same choices as if it had freed them itself.
        const Range taken = shelves.is_only(*shelf) ? found : Range{found.begin, size};
        own.add(taken);
        idle.remove(taken);
      } else if (++unsearched * ranges_searched > std::min(own.count(), idle.count())) {
        unsearched = 0;
        own.add_touching(idle);
      }
    }
  }
  if (const Range found = own.best_fit(size); !found || pages->should_spare(found, size)) {
    if (const std::size_t missing = pages->extend(size, own, idle)) {
      return missing;
    }
  }
  data = own.best_fit(size, pages->frontier()).begin;
  own.remove({data, size});
  return 0;
}

void PagePool::map_ahead(std::span<const std::size_t> sizes, std::size_t whole,
                         const Stream& given) {
  const Stream& stream = order_on(given);
  if (!takes_work(state_of(stream))) {
    return;
  }
  for (Arena& arena : arenas_) {
    std::size_t total = 0;
    for (const std::size_t size : sizes) {
      total += &arena_for(rounded(size)) == &arena ? rounded(size) : 0;
    }
    const Lock lock(mutex_);
    const std::size_t free = arena.idle.bytes() + arena.shelves.bytes();
    if (total > free + detail::page_bytes && arena.pages->could_ever_hold(total)) {
      OwnRanges own(&arena.shelves.of(stream), arena.idle);
      // The new range takes in the free one before it, which has been counted already.
      const std::byte* const frontier = arena.pages->frontier();
      const std::size_t tail =
          own.get().ending_at(frontier).size + arena.idle.ending_at(frontier).size;
      arena.pages->extend_in_bulk(total - free + tail, whole, own.get(), arena.idle);
    }
  }
}

bool PagePool::put_on_shelf(std::byte* data, std::size_t bytes, const Stream& stream) {
  // No graph holds work of the legacy stream's, so the driver needn't be asked about that one.
  if (special_count(data) != 0 || (stream != legacy_ && !takes_work(state_of(stream)))) {
    return false;
  }
  const Range range{data, rounded(bytes)};
  const std::uint64_t id = state_of(stream).id;
  Shelves& shelves = arena_for(range.size).shelves;
  if (Shelf* const shelf = shelves.hint(id); shelf == nullptr || !shelf->put(id, range)) {
    const Lock lock(mutex_);
    shelves.of(stream).put(id, range);
  }
  return true;
}

void PagePool::deallocate(void* data, std::size_t bytes, const Stream& given) noexcept {
  detail::attempt([&] {
    auto* const begin = static_cast<std::byte*>(data);
    const Stream& stream = order_on(given);
    if (stream) {
      detail::backend();  // Throws after a fork, when the locks may be held for good.
    }
    if (!device_.is_cuda() || !put_on_shelf(begin, bytes, stream)) {
      retire({begin, rounded(bytes)}, stream);
    }
  });
}

void PagePool::retire(Range range, const Stream& stream) {
  std::optional<Special> special;
  if (special_count(range.begin) != 0) {
    const Lock lock(mutex_);
    if (auto entry = specials_.extract(range.begin)) {
      special = std::move(entry.mapped());
      --special_count(range.begin);
    } else if (device_.is_cuda() && takes_work(state_of(stream))) {  // It only shares a hash.
      arena_for(range.size).shelves.of(stream).put(state_of(stream).id, range);
      return;
    }
  }
  if (!stream && !special) {
    make_idle(range, {});
    return;
  }
  Special block = std::move(special).value_or(Special{});
  Fences fences = std::exchange(block.graphs, {});
  if (const auto memory = std::move(block.graph_memory);
      memory && keep_for_graphs(*memory, range, stream, fences)) {
    return;
  }
  if (stream.accepts_work() && detail::capturing(stream)) {
    fences.push_back(Fence::of_graph(stream));
  }
  fences.emplace_back(stream);
  release_after(std::move(fences),
                [self = shared_from_this(), range, block] { self->make_idle(range, block); });
}

void PagePool::make_idle(Range range, const Special& special) {
  Lock lock(mutex_);
  const bool on_host = device_ == Device::cpu();
  const Range freed = special.mapped ? special.mapped : range;
  Arena& arena = special.mapped ? large() : arena_for(range.size);
  const Range around = arena.idle.add(freed);
  if (on_host) {
    arena.pages->queue_unused(freed, around);
  }
  if (special.mapped) {  // Its units are too large to share.
    arena.pages->unclaim(special.room);
    arena.pages->release_within(freed, arena.idle, lock);
  }
  if (on_host) {
    release_host_pages_beyond_caps(lock);
  }
}

void* PagePool::allocate_growable(std::size_t bytes, std::size_t max_bytes, const Stream& given) {
  const std::size_t size = rounded(bytes);
  const std::size_t room = std::max(size, rounded(max_bytes));
  Special block;
  if (const Stream& stream = order_on(given); detail::capturing(stream)) {
    block.graphs.push_back(Fence::of_graph(stream));
  }
  Lock lock(mutex_);
  block.room = large().pages->claim(room);
  if (!block.room) {
    return nullptr;
  }
  lock.unlock();
  block.mapped.begin = block.room.begin;
  try {
    reclaiming(size, [&](Lock& /*lock*/) { return extend(block, size); });
  } catch (...) {
    lock.lock();
    large().pages->unclaim(block.room);
    throw;
  }
  lock.lock();
  make_special(block.mapped.begin) = block;
  return block.mapped.begin;
}

std::size_t PagePool::extend(Special& block, std::size_t size) {
  const Range fresh{block.room.begin,
                    detail::round_up(size - block.mapped.size, detail::page_bytes)};
  const std::size_t missing = large().pages->map_claimed(fresh);
  if (missing == 0) {
    block.mapped.size += fresh.size;
    block.room = {fresh.end(), block.room.size - fresh.size};
  }
  return missing;
}

bool PagePool::grow(void* data, std::size_t bytes, std::size_t new_bytes, const Stream& given) {
  const Range old{static_cast<std::byte*>(data), rounded(bytes)};
  const std::size_t size = rounded(new_bytes);
  Lock lock(mutex_);
  if (!specials_.contains(old.begin) &&
      (size <= old.size || grow_among_neighbours(old, size, order_on(given)))) {
    return size >= old.size;
  }
  const auto found = specials_.find(old.begin);
  if (found == specials_.end() || size > found->second.mapped.size + found->second.room.size) {
    return false;
  }
  Special& block = found->second;
  if (size > block.mapped.size) {
    lock.unlock();
    reclaiming(size - block.mapped.size, [&](Lock& /*lock*/) { return extend(block, size); });
  }
  return true;
}

/// Takes the free memory that follows the block. If that is too little but ends at vacant
/// addresses, a large block takes both, and becomes special.
bool PagePool::grow_among_neighbours(Range block, std::size_t size, const Stream& stream) {
  Arena& arena = arena_for(size);
  if (&arena != &arena_for(block.size)) {
    return false;
  }
  const bool has_shelf = device_.is_cuda() && takes_work(state_of(stream));
  OwnRanges ranges(has_shelf ? &arena.shelves.of(stream) : nullptr, arena.idle);
  FreeRanges& own = ranges.get();
  while (has_shelf && block.size + own.starting_at(block.end()).size < size) {
    const Range next = arena.idle.starting_at(block.end() + own.starting_at(block.end()).size);
    if (!next) {
      break;
    }
    own.add(next);
    arena.idle.remove(next);
  }
  const Range free = own.starting_at(block.end());
  const Range whole{block.begin, block.size + free.size};
  if (whole.size >= size) {
    own.remove({free.begin, size - block.size});
    return true;
  }
  const Range room = arena.pages->claim_at(whole.end(), room_to_grow(size));
  if (whole.size + room.size < size) {
    arena.pages->unclaim(room);
  } else {
    own.remove(free);
    make_special(block.begin) = {{}, whole, room};
  }
  return false;
}

std::atomic<std::uint32_t>& PagePool::special_count(const std::byte* data) {
  constexpr std::uint64_t golden_ratio = 0x9E3779B97F4A7C15;
  return special_counts_[(detail::address(data) * golden_ratio >> 54) % special_counts_.size()];
}

PagePool::Special& PagePool::make_special(std::byte* data) {
  Special& special = specials_[data];
  ++special_count(data);
  return special;
}

}  // namespace memory
}  // namespace tonnage
