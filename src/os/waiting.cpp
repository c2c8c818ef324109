#include "os/waiting.hpp"

#include <algorithm>
#include <thread>
#include <tonnage/error.hpp>
#include <utility>

#include "os/workers.hpp"

namespace tonnage::detail {
namespace {

thread_local const WaitHook* latest_hook = nullptr;

}  // namespace

WaitHook::WaitHook(std::function<void()> poll)
    : poll_(std::move(poll)), outer_(std::exchange(latest_hook, this)) {}

WaitHook::~WaitHook() { latest_hook = outer_; }

void WaitHook::poll() {
  const WaitHook hiding(nullptr);
  for (const WaitHook* hook = hiding.outer_; hook != nullptr && hook->poll_; hook = hook->outer_) {
    hook->poll_();
  }
}

}  // namespace tonnage::detail

namespace tonnage::os {

void pause_for(std::chrono::milliseconds time) {
  for (; time.count() > 0; time -= poll_interval) {
    std::this_thread::sleep_for(std::min(time, poll_interval));
    WaitHook::poll();
  }
}

void Crew::start(std::function<void()> task) {
  std::function<void()> body = [state = state_, task = std::move(task)]() mutable {
    std::exception_ptr error;
    try {
      const WaitHook hook([&] {
        if (state->is_stopping) {
          throw CancelledError("the transfer was cancelled");
        }
      });
      std::exchange(task, nullptr)();
    } catch (...) {
      error = std::current_exception();
    }
    const std::lock_guard lock(state->mutex);
    if (error && !state->is_stopping.exchange(true)) {
      state->error = std::exchange(error, nullptr);
    }
    --state->running;
    state->task_ended.notify_all();
  };
  const std::lock_guard lock(state_->mutex);
  if (const int error = start_thread("tonnage-crew", std::move(body)); error != 0) {
    throw SystemError("can't start a thread for a connection", error);
  }
  ++state_->running;
}

void Crew::check() const {
  const std::lock_guard lock(state_->mutex);
  if (state_->error) {
    std::rethrow_exception(state_->error);
  }
}

void Crew::wait_for_at_most(std::size_t tasks) const {
  std::unique_lock lock(state_->mutex);
  wait_until(state_->task_ended, lock, [&] { return state_->running <= tasks; });
  lock.unlock();
  check();
}

void Crew::stop() {
  if (state_) {
    std::unique_lock lock(state_->mutex);
    state_->is_stopping = true;
    state_->task_ended.wait(lock, [&] { return state_->running == 0; });
  }
}

void Crew::release_after(std::chrono::milliseconds time) {
  const std::shared_ptr<State> state = std::move(state_);
  std::unique_lock lock(state->mutex);
  state->task_ended.wait_for(lock, time, [&] { return state->running == 0; });
}

}  // namespace tonnage::os
