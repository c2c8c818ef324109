#pragma once

#include <atomic>
#include <chrono>

#include "core/spin_lock.hpp"

namespace tonnage::transfer {

/// Learns whether the program's own kernels fill a GPU, so that ours get in only between them.
/// CUDA has no call that says so. The sign is that, time after time, none of ours ends for far
/// longer than the link takes to carry their chunks.
class Congestion {
 public:
  using Clock = std::chrono::steady_clock;

  /// A thread has waited for one of our kernels to end.
  void note_wait(Clock::time_point from, Clock::time_point to);

  /// True for a while after the sign. Then the kernels get another try.
  bool holds(Clock::time_point now) const { return now < until_.load(); }

 private:
  detail::SpinLock lock_;
  Clock::time_point last_end_{};
  Clock::time_point last_stall_{};
  std::atomic<Clock::time_point> until_{};
};

}  // namespace tonnage::transfer
