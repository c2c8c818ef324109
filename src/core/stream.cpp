#include <fmt/format.h>

#include <atomic>
#include <map>
#include <mutex>
#include <tonnage/error.hpp>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/stream.hpp>
#include <unordered_map>
#include <vector>

#include "core/stream_state.hpp"

namespace tonnage {
namespace {

using detail::Backend;
using detail::backend;
using detail::StreamState;

constexpr const char* legacy_is_unusable =
    "the legacy default stream can't be used while a stream that it synchronises with is being "
    "captured in a CUDA graph; give the call a stream";

/// Gives each stream one state, so that handles compare equal and `forget` reaches them all.
struct Registry {
  std::mutex mutex;

  std::unordered_map<void*, std::weak_ptr<StreamState>> by_handle;
};

Registry& registry() {
  static auto* const instance = new Registry;  // Outlives global storages.
  return *instance;
}

const detail::EventState& outside_a_graph(const detail::EventState& event) {
  if (event.captured) {
    throw StateError(
        "this event was recorded during a CUDA graph capture; only a stream in that capture can "
        "wait for it");
  }
  return event;  // NOLINT(*-const-ref-from-parameter)
}

int gpu_index(Device device) {
  if (!device.is_cuda()) {
    throw ValueError(
        fmt::format("streams and CUDA's allocators belong to a GPU, not to {}", device.name()));
  }
  return detail::resolve(device).index();
}

}  // namespace

namespace detail {

std::uint64_t unique_number() {
  static std::atomic<std::uint64_t> last = 0;
  return ++last;
}

std::uint64_t thread_number() {
  thread_local const std::uint64_t number = unique_number();
  return number;
}

EventState::~EventState() {
  attempt([&] { backend().destroy(ref); });
}

StreamState::~StreamState() {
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

bool StreamState::ask_if_capturing() const {
  if (this == just_asked) {
    return false;
  }
  Backend& gpus = backend();  // Throws after a fork, when the lock may be held for good.
  const auto lock = wrapped ? std::unique_lock(mutex) : std::unique_lock<std::recursive_mutex>();
  return !forgotten && gpus.capturing(reachable());
}

Event StreamState::record() const {
  if (forgotten) {
    return last_work;
  }
  const auto state = std::make_shared<EventState>(ref.device);
  state->captured = capturing();
  if (state->captured && reachable().handle == legacy_handle) {
    throw StateError(legacy_is_unusable);
  }
  backend().record(state->ref, reachable());
  Event event;
  event.state_ = state;
  return event;
}

Stream registered_stream(void* handle) {
  backend();  // Throws after a fork, when the lock may be held for good.
  const std::lock_guard lock(registry().mutex);
  const auto entry = registry().by_handle.find(handle);
  return StreamAccess::over(entry != registry().by_handle.end() ? entry->second.lock() : nullptr);
}

StreamRef native(const Stream& stream) {
  if (!stream.accepts_work()) {
    const Device device = stream.device();  // Throws for no stream.
    throw StateError(fmt::format("{}: can't queue work on {}", device.name(),
                                 state_of(stream).forgotten ? "a stream that was forgotten"
                                                            : "another thread's default stream"));
  }
  return state_of(stream).ref;
}

void refuse_capture(const Stream& stream, std::string_view what) {
  if (capturing(stream)) {
    throw StateError(
        state_of(stream).reachable().handle == legacy_handle
            ? legacy_is_unusable
            : fmt::format("{} can't be captured in a CUDA graph; do it before or after the capture",
                          what));
  }
}

}  // namespace detail

bool Event::done() const { return !state_ || backend().done(outside_a_graph(*state_).ref); }

void Event::synchronize() const {
  if (state_) {
    backend().synchronize(outside_a_graph(*state_).ref);
  }
}

Stream detail::stream_without_kernels(Device device) {
  const auto state = std::make_shared<StreamState>(StreamRef{gpu_index(device), nullptr});
  state->ref = backend().create_stream(state->ref.device, Priority::normal);
  state->owned = true;
  state->exposed = false;
  const std::lock_guard lock(registry().mutex);
  registry().by_handle[state->ref.handle] = state;
  return StreamAccess::over(state);
}

Stream::Stream(Device device) : Stream(detail::stream_without_kernels(device)) {
  backend().load_kernels(state_->ref.device);
}

Stream Stream::over(std::shared_ptr<StreamState> state) {
  Stream stream;
  stream.state_ = std::move(state);
  return stream;
}

Stream Stream::legacy(Device device) {
  const int index = gpu_index(device);
  static const auto* const states = [] {
    auto made = std::make_unique<std::vector<StreamState*>>();
    for (int each = 0; each < backend().device_count(); ++each) {
      made->push_back(new StreamState({each, detail::legacy_handle}));
    }
    return made.release();
  }();
  // These live for ever, so their handles count nothing, and threads don't contend to copy them.
  return over({std::shared_ptr<void>(), states->at(static_cast<std::size_t>(index))});
}

Stream Stream::per_thread(Device device) {
  const int index = gpu_index(device);
  thread_local std::map<int, std::shared_ptr<StreamState>> states;
  auto& state = states[index];
  if (!state) {
    backend().load_kernels(index);
    state = std::make_shared<StreamState>(detail::StreamRef{index, detail::per_thread_handle});
    state->thread = detail::thread_number();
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
    state->wrapped = true;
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
  detail::refuse_capture(stream, "forgetting a stream");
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

bool Stream::accepts_work() const noexcept { return state_ && state_->accepts_work(); }

void* Stream::handle() const {
  state().exposed = true;
  return detail::native(*this).handle;
}

Event Stream::record() const {
  backend();  // Throws after a fork, when the lock may be held for good.
  const std::lock_guard lock(state().mutex);
  return state_->record();
}

void Stream::wait(const Event& event) const {
  const detail::StreamRef ref = detail::native(*this);
  if (!event.state_) {
    return;
  }
  if (event.state_->captured) {
    state_->exposed = true;  // The wait joins this stream to the capture.
  } else {
    detail::refuse_capture(*this, "a wait for an event from outside the capture");
  }
  backend().wait(ref, event.state_->ref);
}

bool Stream::idle() const {
  StreamState& self = state();
  Backend& gpus = backend();
  const std::lock_guard lock(self.mutex);
  detail::refuse_capture(*this, "asking whether a stream is idle");
  return self.forgotten ? self.last_work.done() : accepts_work() && gpus.idle(self.ref);
}

void Stream::synchronize() const {
  const StreamState& self = state();
  detail::refuse_capture(*this, "a wait for a stream");
  if (accepts_work()) {
    backend().synchronize(self.ref);
  } else {
    record().synchronize();
  }
}

}  // namespace tonnage
