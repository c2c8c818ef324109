// A GPU pool's freed memory, kept by the stream whose queued work may still use it.
#pragma once

#include <array>
#include <atomic>
#include <list>
#include <mutex>

#include "core/fence.hpp"
#include "core/spin_lock.hpp"
#include "core/stream_state.hpp"
#include "memory/free_ranges.hpp"

namespace tonnage::memory {

/// One stream's free ranges, under a lock of their own so that streams don't contend.
class alignas(64) Shelf {
 public:
  ~Shelf() { hold({}); }

  /// Null if nothing fits, or if the shelf is not `stream_id`'s.
  std::byte* take(std::uint64_t stream_id, std::size_t size, const std::byte* frontier) {
    const std::lock_guard lock(lock_);
    if (stream_id != stream_id_) {
      return nullptr;
    }
    if (returned_.size == size) {
      return last_taken_ = std::exchange(returned_, {}).begin;
    }
    const Range found = settled().best_fit(size, frontier);
    if (found) {
      free_.remove({found.begin, size});
    }
    return last_taken_ = found.begin;
  }

  /// False if the shelf is not `stream_id`'s.
  [[gnu::always_inline]] bool put(std::uint64_t stream_id, Range range) {
    const std::lock_guard lock(lock_);
    if (stream_id != stream_id_) {
      return false;
    }
    if (range.begin == std::exchange(last_taken_, nullptr)) {
      returned_ = range;
    } else {
      settled().add(range);
    }
    return true;
  }

 private:
  friend class Shelves;

  void hold(const Stream& stream);

  FreeRanges& settled() {
    last_taken_ = nullptr;
    if (returned_) {
      free_.add(std::exchange(returned_, {}));
    }
    return free_;
  }

  detail::SpinLock lock_;
  std::uint64_t stream_id_ = 0;
  /// A block that comes straight back waits here. A search for its size would only find it again,
  /// so skipping the search changes no address.
  Range returned_;
  std::byte* last_taken_ = nullptr;
  FreeRanges free_;

  // Under the pool's lock.
  Stream stream_;      // None while the shelf is unused.
  FreeRanges fenced_;  // On their way to other streams, once `fence_` passes.
  detail::Fence fence_;
};

/// The pool's lock guards everything but `hint`. Nothing here waits.
class Shelves {
 public:
  /// Ranges move to `idle` once no work can use them.
  explicit Shelves(FreeRanges& idle) : idle_(idle) {}

  /// The shelf that is probably this stream's, or null.
  Shelf* hint(std::uint64_t stream_id) const {
    return hints_[stream_id % hints_.size()].load(std::memory_order_acquire);
  }

  Shelf& of(const Stream& stream);
  bool is_only(const Shelf& shelf) const;

  /// Moves all of a shelf's ranges into `ranges`, and back.
  static void unload(Shelf& shelf, FreeRanges& ranges);
  static void reload(Shelf& shelf, FreeRanges& ranges);

  /// Calls in memory for a request of `size` from all shelves but `own`.
  void call_in(std::size_t size, const Shelf* own);
  /// Returns the fences that the rest waits behind.
  detail::Fences call_in_all();
  /// For a caller who has seen those fences pass, with no call on the pool since.
  void make_all_idle();

  std::size_t bytes();

 private:
  void call_in(Shelf& shelf, std::size_t size, std::size_t goal);
  void collect(Shelf& shelf);
  /// `own` is unloaded, so it only looks empty.
  void retire_abandoned(const Shelf* own = nullptr);

  FreeRanges& idle_;
  std::list<Shelf, detail::SureAllocator<Shelf>> shelves_;
  decltype(shelves_) unused_;  // Kept, because a hint may still point to one.
  std::array<std::atomic<Shelf*>, 256> hints_{};
};

}  // namespace tonnage::memory
