#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <thread>

namespace tonnage::transfer {

/// Counts the bytes of a job's sources as its threads finish them.
class Meter {
 public:
  /// `report` gets the count, only on this thread, and stops the job by throwing.
  explicit Meter(std::function<void(std::size_t)> report) : report_(std::move(report)) {}

  /// The caller holds no slot and no lock.
  void add(std::size_t bytes) {
    const std::size_t done = done_ += bytes;
    if (std::this_thread::get_id() == owner_) {
      report_(done);
    }
  }

 private:
  std::function<void(std::size_t)> report_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::atomic<std::size_t> done_ = 0;
};

}  // namespace tonnage::transfer
