#pragma once

#include <atomic>
#include <thread>

namespace tonnage::detail {

/// For sections of a few nanoseconds. It takes one atomic instruction where a mutex takes two.
class SpinLock {
 public:
  [[gnu::always_inline]] void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) {
      wait();
    }
  }

  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  [[gnu::cold]] void wait() const {
    while (held_.load(std::memory_order_relaxed)) {
      std::this_thread::yield();
    }
  }

  std::atomic<bool> held_ = false;
};

}  // namespace tonnage::detail
