#include <fmt/format.h>

#include <atomic>
#include <map>
#include <mutex>
#include <tonnage/error.hpp>
#include <tonnage/stream.hpp>
#include <unordered_map>

#include "core/backend.hpp"
#include "core/cleanup.hpp"

namespace tonnage {
namespace detail {

struct EventState {
  explicit EventState(int device) : ref(backend().create_event(device)) {}
  EventState(const EventState&) = delete;
  EventState& operator=(const EventState&) = delete;
  ~EventState() {
    attempt([&] { backend().destroy(ref); });
  }

  EventRef ref;
};

struct StreamState {
  explicit StreamState(StreamRef ref) : ref(ref) {}
  StreamState(const StreamState&) = delete;
  StreamState& operator=(const StreamState&) = delete;
  ~StreamState();

  StreamRef ref;
  bool owned = false;
  std::uint64_t thread = 0;  // Whose default stream this is, or 0.

  std::mutex mutex;  // Keeps `forget` from returning while another thread uses the handle.
  std::atomic<bool> forgotten = false;
  Event last_work;  // Stands in for a forgotten stream.
};

}  // namespace detail

namespace {

using detail::Backend;
using detail::backend;
using detail::StreamState;

/// Gives each stream one state, so that handles compare equal and `forget` reaches them all.
struct Registry {
  std::mutex mutex;
  std::map<int, std::shared_ptr<StreamState>> legacy;
  std::unordered_map<void*, std::weak_ptr<StreamState>> by_handle;
};

Registry& registry() {
  static auto* const instance = new Registry;  // Outlives global storages.
  return *instance;
}

/// Unlike a thread's id, this is never given to a later thread.
std::uint64_t thread_number() {
  static std::atomic<std::uint64_t> last = 0;
  thread_local const std::uint64_t number = ++last;
  return number;
}

int gpu_index(Device device) {
  if (!device.is_cuda()) {
    throw ValueError(fmt::format("a stream belongs to a GPU, not to {}", device.name()));
  }
  return detail::resolve(device).index();
}

}  // namespace

detail::StreamState::~StreamState() {
  attempt([&] {
    Backend& gpus = backend();  // Throws after a fork, when the lock may be held for good.
    {
      const std::lock_guard lock(registry().mutex);
      const auto entry = registry().by_handle.find(ref.handle);
      if (entry != registry().by_handle.end() && entry->second.expired()) {
        registry().by_handle.erase(entry);
      }
    }
    if (owned) {
      gpus.destroy(ref);
    }
  });
}

bool Event::done() const { return !state_ || backend().done(state_->ref); }

void Event::synchronize() const {
  if (state_) {
    backend().synchronize(state_->ref);
  }
}

Stream::Stream(Device device)
    : state_(std::make_shared<StreamState>(detail::StreamRef{gpu_index(device), nullptr})) {
  backend().load_kernels(state_->ref.device);
  state_->ref = backend().create_stream(state_->ref.device);
  state_->owned = true;
  const std::lock_guard lock(registry().mutex);
  registry().by_handle[state_->ref.handle] = state_;
}

Stream Stream::over(std::shared_ptr<StreamState> state) {
  Stream stream;
  stream.state_ = std::move(state);
  return stream;
}

Stream Stream::legacy(Device device) {
  const int index = gpu_index(device);
  const std::lock_guard lock(registry().mutex);
  auto& state = registry().legacy[index];
  if (!state) {
    state = std::make_shared<StreamState>(detail::StreamRef{index, detail::legacy_handle});
  }
  return over(state);
}

Stream Stream::per_thread(Device device) {
  const int index = gpu_index(device);
  thread_local std::map<int, std::shared_ptr<StreamState>> states;
  auto& state = states[index];
  if (!state) {
    backend().load_kernels(index);
    state = std::make_shared<StreamState>(detail::StreamRef{index, detail::per_thread_handle});
    state->thread = thread_number();
  }
  return over(state);
}

Stream Stream::wrap(void* handle, Device device) {
  if (handle == nullptr || handle == detail::legacy_handle) {
    return legacy(device);
  }
  if (handle == detail::per_thread_handle) {
    return per_thread(device);
  }
  const int index = gpu_index(device);
  backend().load_kernels(index);
  std::shared_ptr<StreamState> state;  // Destroyed after the lock, which its destructor takes.
  const std::lock_guard lock(registry().mutex);
  auto& entry = registry().by_handle[handle];
  state = entry.lock();
  if (!state) {
    state = std::make_shared<StreamState>(detail::StreamRef{index, handle});
    entry = state;
  } else if (device.index() >= 0 && state->ref.device != index) {
    throw ValueError(fmt::format("stream {} belongs to cuda:{}, not to cuda:{}", handle,
                                 state->ref.device, index));
  }
  return over(state);
}

void Stream::forget(void* handle) {
  Stream stream;
  const std::lock_guard lock(registry().mutex);
  const auto entry = registry().by_handle.find(handle);
  if (entry != registry().by_handle.end()) {
    stream.state_ = entry->second.lock();
  }
  if (!stream || stream.state_->owned) {
    return;
  }
  Event last_work = stream.record();
  const std::lock_guard state_lock(stream.state_->mutex);
  stream.state_->last_work = std::move(last_work);
  stream.state_->forgotten = true;
  registry().by_handle.erase(entry);
}

StreamState& Stream::state() const {
  if (!state_) {
    throw StateError("this Stream is empty; make one with Stream(Device::cuda())");
  }
  return *state_;
}

Device Stream::device() const { return Device::cuda(state().ref.device); }

bool Stream::accepts_work() const noexcept {
  return state_ && !state_->forgotten && (state_->thread == 0 || state_->thread == thread_number());
}

void* Stream::handle() const {
  const StreamState& self = state();
  if (!accepts_work()) {
    throw StateError(self.forgotten ? "can't queue work on a stream that was forgotten"
                                    : "can't queue work on another thread's default stream");
  }
  return self.ref.handle;
}

Event Stream::record() const {
  StreamState& self = state();
  Backend& gpus = backend();
  const std::lock_guard lock(self.mutex);
  if (self.forgotten) {
    return self.last_work;
  }
  Event event;
  event.state_ = std::make_shared<const detail::EventState>(self.ref.device);
  // Another thread's default stream has no handle here, but the legacy stream waits for it.
  gpus.record(event.state_->ref,
              {self.ref.device, accepts_work() ? self.ref.handle : detail::legacy_handle});
  return event;
}

void Stream::wait(const Event& event) const {
  const detail::StreamRef ref = detail::native(*this);
  if (event.state_) {
    backend().wait(ref, event.state_->ref);
  }
}

bool Stream::idle() const {
  StreamState& self = state();
  Backend& gpus = backend();
  const std::lock_guard lock(self.mutex);
  return self.forgotten ? self.last_work.done() : accepts_work() && gpus.idle(self.ref);
}

void Stream::synchronize() const {
  if (accepts_work()) {
    backend().synchronize(state_->ref);
  } else {
    record().synchronize();
  }
}

}  // namespace tonnage
