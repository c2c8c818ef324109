// The memory that a pool holds from the system.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "memory/free_ranges.hpp"

namespace tonnage::memory {

using Lock = std::unique_lock<std::mutex>;

/// Memory comes in units, each of which can be given back only whole. The pool's lock guards
/// everything but `reserved_bytes` and `frontier`.
class Pages {
 public:
  /// No block can be larger than `capacity`.
  explicit Pages(std::size_t capacity) : capacity_(capacity) {}
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  virtual ~Pages() = default;

  /// Adds memory to `own`, with free neighbours from `common`, until it has a range of `size`.
  /// The two may be one set. Returns 0, or else the bytes to give back before another try.
  virtual std::size_t extend(std::size_t size, FreeRanges& own, FreeRanges& common) = 0;

  /// Gives back about `goal` bytes of the units that lie wholly in `idle`, and says whether there
  /// were any. It may let go of the lock meanwhile.
  bool release(FreeRanges& idle, std::size_t goal, Lock& lock);
  void release_within(Range range, FreeRanges& idle, Lock& lock);

  // For blocks with addresses of their own. Segments have none to give.

  /// `size` or more vacant addresses.
  virtual Range claim(std::size_t /*size*/) { return {}; }
  /// As many as there are from `address` on, up to about `size`.
  virtual Range claim_at(const std::byte* /*address*/, std::size_t /*size*/) { return {}; }
  virtual void unclaim(Range /*range*/) {}
  /// Maps claimed addresses as one unit. Returns what `extend` does.
  virtual std::size_t map_claimed(Range range) { return range.size; }

  bool could_ever_hold(std::size_t size) const { return size <= capacity_ && size <= limit; }
  std::size_t reserved_bytes() const { return reserved_bytes_; }
  /// What blocks can use of that.
  std::size_t usable_bytes() const { return usable_bytes_; }
  /// Where the latest extension ended. The free range before it can grow, so it is used last.
  const std::byte* frontier() const { return frontier_.load(std::memory_order_relaxed); }

  std::size_t limit = SIZE_MAX;
  std::size_t peak_reserved_bytes = 0;
  std::size_t maps = 0;
  std::size_t unmaps = 0;

 protected:
  struct Unit {
    Range usable;
    std::size_t reserved;
  };

  /// By how much `bytes` more would pass the limit.
  std::size_t excess(std::size_t bytes) const;
  void add_unit(Unit unit);
  void set_frontier(const std::byte* address) { frontier_ = address; }
  virtual void give_back(const std::vector<Unit>& units, Lock& lock) = 0;

 private:
  /// Appends the units in `range`, last first, and lowers `goal` by their size.
  void collect(Range range, std::size_t& goal, std::vector<Unit>& units) const;
  void remove(const std::vector<Unit>& units, FreeRanges& idle, Lock& lock);

  std::size_t capacity_;
  std::map<const std::byte*, Unit> units_;  // By the end.
  std::atomic<std::size_t> reserved_bytes_ = 0;
  std::size_t usable_bytes_ = 0;
  alignas(64) std::atomic<const std::byte*> frontier_ = nullptr;
};

/// Addresses, and pages that can be put behind any of them. Null and false mean too little.
struct AddressSpace {
  std::size_t capacity;
  /// How many addresses to take at a time.
  std::size_t region_bytes;
  std::function<std::byte*(std::size_t)> reserve;
  std::function<void(Range)> unreserve;
  std::function<bool(Range)> map;
  std::function<void(Range)> unmap;
};

std::unique_ptr<Pages> mapped_pages(AddressSpace space);

/// Memory that comes with its own addresses. A block must lie within one segment.
struct SegmentSource {
  std::size_t capacity;
  std::function<std::byte*(std::size_t)> allocate;
  /// May wait for the GPU.
  std::function<void(Range)> free;
};

std::unique_ptr<Pages> segments(SegmentSource source);

}  // namespace tonnage::memory
