#include "residency/lanes.hpp"

#include <tonnage/interop/cleanup.hpp>

#include "os/waiting.hpp"
#include "transfer/job.hpp"

namespace tonnage::residency {
namespace {

constexpr std::size_t lane_count = 2;
constexpr const char* what_a_lane_does = "the fetch of a weight";

}  // namespace

void Lanes::Queue::run(Fetch& fetch, const transfer::Report& report,
                       std::unique_lock<std::mutex>& lock) {
  fetch.is_taken = true;
  lock.unlock();
  std::exception_ptr error;
  try {
    const transfer::Report goes_on = [&](std::size_t bytes, std::size_t total) {
      return !fetch.is_cancelled && report(bytes, total);
    };
    transfer::Meter meter(what_a_lane_does, goes_on, SIZE_MAX);
    fetch.work(meter);
  } catch (...) {
    error = std::current_exception();
  }
  fetch.work = nullptr;
  lock.lock();
  fetch.error = std::move(error);
  fetch.is_done = true;
  done.notify_all();
}

// An exit cancels the job. What it leaves in the queue is run by whoever needs it.
void Lanes::Queue::serve(const transfer::Report& report) {
  std::unique_lock lock(mutex);
  while (!waiting.empty() && report(0, 0)) {
    const Ticket fetch = std::move(waiting.front());
    waiting.pop_front();
    if (!fetch->is_taken) {
      run(*fetch, report, lock);
    }
  }
  --lanes;
}

Lanes::Ticket Lanes::add(std::function<void(transfer::Meter&)> work) {
  auto fetch = std::make_shared<Fetch>(std::move(work));
  const std::lock_guard lock(queue_->mutex);
  queue_->waiting.push_back(fetch);
  // Without a lane, the fetch only loses its head start.
  if (queue_->lanes < lane_count && detail::attempt([&] {
        transfer::start_job({what_a_lane_does}, [queue = queue_](const transfer::Report& report) {
          queue->serve(report);
        });
      })) {
    ++queue_->lanes;
  }
  return fetch;
}

void Lanes::finish(const Ticket& fetch) {
  std::unique_lock lock(queue_->mutex);
  if (!fetch->is_taken) {
    queue_->run(*fetch, transfer::polling_hooks(), lock);
  }
  os::wait_until(queue_->done, lock, [&] { return fetch->is_done; });
  if (fetch->error) {
    std::rethrow_exception(fetch->error);
  }
}

void Lanes::cancel(const Ticket& fetch) {
  fetch->is_cancelled = true;
  std::unique_lock lock(queue_->mutex);
  if (!std::exchange(fetch->is_taken, true)) {
    fetch->work = nullptr;
    fetch->is_done = true;
    fetch->error = std::make_exception_ptr(CancelledError("the fetch of a weight was cancelled"));
  }
  queue_->done.wait(lock, [&] { return fetch->is_done; });
}

}  // namespace tonnage::residency
