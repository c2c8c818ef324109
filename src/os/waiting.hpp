// Waits that can be cancelled, and threads that spend their time in such waits.
//
// Whatever waits for a network calls `WaitHook::poll` every `poll_interval`. On a caller's thread
// that reaches the caller's progress callback. On a worker or in a crew, it throws once the work
// has failed elsewhere, or is no longer wanted.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/wait_hook.hpp>

namespace tonnage::os {

using detail::WaitHook;

inline constexpr std::chrono::milliseconds poll_interval(100);

/// Returns, with the lock, once `is_ready` holds. The hooks run without the lock, so it is not held
/// if one of them throws.
template <class IsReady>
void wait_until(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                const IsReady& is_ready) {
  while (!changed.wait_for(lock, poll_interval, is_ready)) {
    lock.unlock();
    WaitHook::poll();
    lock.lock();
  }
}

void pause_for(std::chrono::milliseconds time);

/// Runs each task on a thread of its own. The first failure stops the other tasks.
class Crew : detail::Immovable {
 public:
  ~Crew() { stop(); }

  /// Throws SystemError if the system refuses a thread.
  void start(std::function<void()> task);
  /// Throws what the first task to fail has thrown.
  void check() const;
  /// Waits until at most that many tasks run, and then checks.
  void wait_for_at_most(std::size_t tasks) const;
  /// Makes the tasks' waits throw CancelledError, and waits for the tasks to end.
  void stop();
  /// Waits at most that long, and lets the tasks that are left go on without the crew.
  void release_after(std::chrono::milliseconds time);

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable task_ended;
    std::size_t running = 0;
    std::exception_ptr error;
    std::atomic<bool> is_stopping = false;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace tonnage::os
