#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <string>
#include <thread>
#include <tonnage/error.hpp>
#include <tonnage/interop/wait_hook.hpp>
#include <utility>

namespace tonnage::transfer {

/// Takes the bytes that are done and their total, and returns false to cancel the work.
using Report = std::function<bool(std::size_t done, std::size_t total)>;

/// The report of work that only the calling thread's wait hooks can cancel.
inline const Report& polling_hooks() {
  static const auto* const report = new Report([](std::size_t /*done*/, std::size_t /*total*/) {
    detail::WaitHook::poll();
    return true;
  });
  return *report;
}

/// Counts the bytes of a call's sources as its threads finish them, and reports the count on the
/// thread that made the meter. Its calls throw CancelledError, or whatever the report throws.
class Meter {
 public:
  /// `what` starts the message if the work is cancelled. `report` may be empty, and outlives this.
  Meter(std::string what, const Report& report, std::size_t total, std::size_t done = 0)
      : what_(std::move(what)), report_(report), total_(total), done_(done) {}

  /// The caller holds no slot and no lock. Only `finish` reports that all is done.
  void add(std::size_t bytes) {
    const std::size_t done = done_ += bytes;
    if (done < total_ && std::this_thread::get_id() == owner_) {
      tell(done);
    }
  }
  /// For a WaitHook, on the meter's own thread: repeats the count, so that a wait can be cancelled.
  void repeat() const {
    if (std::this_thread::get_id() == owner_) {
      tell(std::min<std::size_t>(done_, std::max<std::size_t>(total_, 1) - 1));
    }
  }
  void start() const { tell(done_); }
  void finish() const { tell(total_); }
  std::size_t done() const { return done_; }
  /// Reports a count that the caller keeps itself.
  void tell(std::size_t done) const {
    if (report_ && !report_(done, total_)) {
      throw CancelledError(what_ + " was cancelled");
    }
  }

 private:
  std::string what_;
  const Report& report_;
  std::size_t total_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::atomic<std::size_t> done_;
};

}  // namespace tonnage::transfer
