// Runs the fetches that need a thread, in the order in which they are needed.
//
// A job for each fetch would share the link among all that are ahead, and the first would arrive
// with the last. So two jobs, the lanes, take them in turn from one queue: one starts a weight
// while the other finishes one. A lane ends when the queue is empty.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

#include "transfer/meter.hpp"

namespace tonnage::residency {

class Lanes {
 public:
  /// Its work gives the meter to the engine, which is how it is cancelled.
  struct Fetch {
    explicit Fetch(std::function<void(transfer::Meter&)> given) : work(std::move(given)) {}

    std::function<void(transfer::Meter&)> work;
    std::atomic<bool> is_cancelled = false;
    // The queue's mutex guards these.
    bool is_taken = false;
    bool is_done = false;
    std::exception_ptr error;
  };
  using Ticket = std::shared_ptr<Fetch>;

  Ticket add(std::function<void(transfer::Meter&)> work);
  /// Waits for the fetch, and throws its error. If no lane has taken it yet, the caller runs it.
  void finish(const Ticket& fetch);
  /// On return its work has ended and is destroyed.
  void cancel(const Ticket& fetch);

 private:
  struct Queue {
    void run(Fetch& fetch, const transfer::Report& report, std::unique_lock<std::mutex>& lock);
    void serve(const transfer::Report& report);

    std::mutex mutex;
    std::condition_variable done;
    /// It may also hold fetches that a caller has taken.
    std::deque<Ticket> waiting;
    std::size_t lanes = 0;
  };

  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
};

}  // namespace tonnage::residency
