// The order of a simulated GPU's work: each step runs as late as CUDA's rules permit.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/backend.hpp"

namespace tonnage::simulated {

/// The device's one lock.
class Mutex {
 public:
  void lock() {
    mutex_.lock();
    is_held_here = true;
  }
  void unlock() {
    is_held_here = false;
    mutex_.unlock();
  }

  static inline thread_local bool is_held_here = false;

 private:
  std::mutex mutex_;
};

using Lock = std::unique_lock<Mutex>;

struct Step {
  std::function<void()> work;
  std::vector<std::shared_ptr<Step>> after{};
  bool held = false;  // By a gate.
  bool done = false;
  int polls = 0;
};

using StepPointer = std::shared_ptr<Step>;

/// The work captured from one or more streams, in an order that respects their events.
struct Recording {
  std::vector<std::function<void()>> work;
  std::shared_ptr<const void> token = std::make_shared<char>();
};

/// The caller holds the device's one lock throughout. Waits release it.
class Timeline {
 public:
  detail::StreamRef create_stream(int device);
  void destroy(detail::StreamRef stream);
  /// The stream's latest step. Null is done.
  StepPointer tail(detail::StreamRef stream);
  StepPointer enqueue(detail::StreamRef stream, std::function<void()> work,
                      StepPointer after = nullptr);

  /// Runs the step and what it depends on, and nothing else.
  void finish(const StepPointer& step, Lock& lock);
  void finish_all(Lock& lock);
  /// Says no many times before the work runs, so that loops which poll still end.
  bool poll(const StepPointer& step);
  void release(Step& held);

  /// Null unless the stream is being captured.
  std::shared_ptr<Recording> recording(detail::StreamRef stream) { return queue(stream).recording; }
  bool capturing(detail::StreamRef stream);
  void join(detail::StreamRef stream, std::shared_ptr<Recording> recording) {
    queue(stream).recording = std::move(recording);
  }
  void end_capture(const Recording& recording);

  std::size_t stream_count() const { return created_; }

 private:
  struct Queue {
    int device;
    bool blocking;  // Whether it synchronises with the legacy stream.
    StepPointer tail{};
    std::shared_ptr<Recording> recording{};
  };

  Queue& queue(detail::StreamRef stream);
  /// Returns the held step that stopped it, if any.
  static StepPointer advance(const StepPointer& goal);

  std::map<std::pair<int, std::uintptr_t>, Queue> queues_;
  std::vector<StepPointer> orphans_;  // The last steps of destroyed streams.
  std::uintptr_t last_handle_ = 16;
  std::size_t created_ = 0;
  std::condition_variable_any released_;
};

}  // namespace tonnage::simulated
