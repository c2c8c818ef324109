// The memory that a pool holds from the system.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <tonnage/device.hpp>
#include <tonnage/interop/sizes.hpp>

#include "memory/free_ranges.hpp"

namespace tonnage::memory {

using Lock = std::unique_lock<std::mutex>;

/// A pool's totals. Its lock guards all but `reserved_bytes`.
struct Ledger {
  std::size_t limit = SIZE_MAX;
  std::atomic<std::size_t> reserved_bytes = 0;
  /// What blocks can use of that.
  std::size_t usable_bytes = 0;
  std::size_t peak_reserved_bytes = 0;
  std::size_t maps = 0;
  std::size_t unmaps = 0;
};

/// Memory comes in units, each of which can be given back only whole. The pool's lock guards
/// everything but `frontier`.
class Pages : detail::Immovable {
 public:
  /// No block can be larger than `capacity`.
  Pages(Ledger& ledger, std::size_t capacity) : ledger_(ledger), capacity_(capacity) {}
  virtual ~Pages() = default;

  /// Adds memory to `own`, with free neighbours from `common`, until it has a range of `size`.
  /// The two may be one set. Returns 0, or else the bytes to give back before another try.
  virtual std::size_t extend(std::size_t size, FreeRanges& own, FreeRanges& common) = 0;

  /// The same in larger units, for blocks of `whole` bytes in all that come and go together. It may
  /// do nothing.
  virtual void extend_in_bulk(std::size_t /*size*/, std::size_t /*whole*/, FreeRanges& /*own*/,
                              FreeRanges& /*common*/) {}

  /// Gives back about `goal` bytes of the units that lie wholly in `idle`, and says whether there
  /// were any. It may let go of the lock meanwhile.
  bool release(FreeRanges& idle, std::size_t goal, Lock& lock);
  void release_within(Range range, FreeRanges& idle, Lock& lock);

  // The host's pool gives memory back as blocks are freed, so it can't search `idle` each time.
  // It queues each unit that a free leaves wholly unused. A unit that is used again stays in the
  // queue until its turn, so allocating costs nothing here.

  /// `around` is the idle range that `freed` has become part of.
  void queue_unused(Range freed, Range around);
  /// At least the bytes of all units that are wholly unused.
  std::size_t queued_bytes() const { return queued_bytes_; }
  /// Takes the oldest unit off a queue that isn't empty, and gives it back if it is still unused.
  void release_oldest(FreeRanges& idle, Lock& lock);

  // For blocks with addresses of their own. Segments have none to give.

  /// `size` or more vacant addresses.
  virtual Range claim(std::size_t /*size*/) { return {}; }
  /// As many as there are from `address` on, up to about `size`.
  virtual Range claim_at(const std::byte* /*address*/, std::size_t /*size*/) { return {}; }
  virtual void unclaim(Range /*range*/) {}
  /// Maps claimed addresses as one unit. Returns what `extend` does.
  virtual std::size_t map_claimed(Range range) { return range.size; }

  /// Whether a block of `size` is better given new memory than a part of this free range.
  virtual bool should_spare(Range /*range*/, std::size_t /*size*/) const { return false; }

  bool could_ever_hold(std::size_t size) const {
    return size <= std::min(capacity_, ledger_.limit);
  }
  /// Where the latest extension ended. The free range before it can grow, so it is used last.
  const std::byte* frontier() const { return frontier_.load(std::memory_order_relaxed); }

 protected:
  struct Unit {
    Range usable;
    std::size_t reserved;
    std::uint64_t turn = 0;  // Its key in the queue, or 0.
  };
  using Units = detail::SureVector<Unit>;

  const Ledger& ledger() const { return ledger_; }
  bool is_a_unit(Range range) const;
  /// By how much `bytes` more would pass the limit.
  std::size_t excess(std::size_t bytes) const;
  void add_unit(Unit unit);
  void set_frontier(const std::byte* address) { frontier_ = address; }
  virtual void give_back(const Units& units, Lock& lock) = 0;

 private:
  /// Appends the units in `range`, last first, and lowers `goal` by their size.
  void collect(Range range, std::size_t& goal, Units& units) const;
  void dequeue(Unit& unit);
  void remove(const Units& units, FreeRanges& idle, Lock& lock);

  Ledger& ledger_;
  std::size_t capacity_;
  detail::SureMap<const std::byte*, Unit> units_;  // By the end.
  detail::SureMap<std::uint64_t, Unit*> queue_;
  std::uint64_t turns_ = 0;
  std::size_t queued_bytes_ = 0;
  /// All its units are in the queue, which spares a loop over one block the search for them.
  Range known_queued_;

  alignas(64) std::atomic<const std::byte*> frontier_ = nullptr;
};

using PageSource = std::function<std::unique_ptr<Pages>(Ledger&)>;

/// Addresses, and pages that can be put behind any of them. Null and false mean too little.
struct AddressSpace {
  std::size_t capacity;
  /// How many addresses to take at a time.
  std::size_t region_bytes;
  std::function<std::byte*(std::size_t)> reserve;
  std::function<void(Range)> unreserve;
  std::function<bool(Range)> map;
  std::function<void(Range)> unmap;
  /// The most to map as one unit. A unit costs the same to map whatever its size, but one live byte
  /// keeps all of it.
  std::size_t unit_bytes = 4 * detail::page_bytes;
};

PageSource mapped_pages(const AddressSpace& space);

/// Memory that comes with its own addresses: pinned memory, or that of a GPU that can't map pages.
/// A block must lie within one segment.
PageSource segments(Device device);

}  // namespace tonnage::memory
