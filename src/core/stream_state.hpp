// What Stream and Event handles point to.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string_view>
#include <tonnage/stream.hpp>
#include <utility>

#include "core/backend.hpp"

namespace tonnage::detail {

struct EventState : Immovable {
  explicit EventState(int device) : ref(backend().create_event(device)) {}
  ~EventState();

  EventRef ref;
  bool captured = false;  // Then it is only an edge in a graph, and the host can't ask about it.
};

/// Never 0, and never given twice.
std::uint64_t unique_number();

/// Unlike a thread's id, this is never given to a later thread.
std::uint64_t thread_number();

struct StreamState : Immovable {
  explicit StreamState(StreamRef ref) : ref(ref) {}
  ~StreamState();

  bool is_here() const { return thread == 0 || thread == thread_number(); }
  bool accepts_work() const { return !forgotten && is_here(); }

  /// Another thread's default stream has no handle here, but the legacy stream waits for it.
  StreamRef reachable() const { return is_here() ? ref : StreamRef{ref.device, legacy_handle}; }

  /// Whether work would go into a CUDA graph, and a query or a wait would ruin the capture.
  bool capturing() const { return exposed && ask_if_capturing(); }
  bool ask_if_capturing() const;

  /// The caller holds `mutex`.
  Event record() const;

  static inline thread_local const StreamState* just_asked = nullptr;  // See `Uncaptured`.

  const std::uint64_t id = unique_number();
  StreamRef ref;
  bool owned = false;
  bool wrapped = false;      // A caller's own, which may be forgotten at any moment.
  std::uint64_t thread = 0;  // Whose default stream this is, or 0.
  /// False while the program has no way to capture it, which saves asking the driver.
  std::atomic<bool> exposed = true;

  /// How many of its handles are on pools' shelves, which queue no work.
  std::atomic<long> shelves = 0;

  /// Keeps `forget` from returning while another thread uses the handle.
  mutable std::recursive_mutex mutex;
  std::atomic<bool> forgotten = false;
  Event last_work;                    // Stands in for a forgotten stream.
  std::shared_ptr<const void> owner;  // Keeps a caller's stream alive.
};

struct StreamAccess {
  static const std::shared_ptr<StreamState>& state(const Stream& stream) { return stream.state_; }
  static Stream over(std::shared_ptr<StreamState> state) { return Stream::over(std::move(state)); }
};

/// `stream` is not empty.
inline StreamState& state_of(const Stream& stream) { return *StreamAccess::state(stream); }

inline bool capturing(const Stream& stream) { return stream && state_of(stream).capturing(); }

/// For a caller who has just learned that a stream isn't being captured: while this lives, the
/// calls that it makes don't ask the driver again.
class Uncaptured : Immovable {
 public:
  explicit Uncaptured(const Stream& stream)
      : before_(std::exchange(StreamState::just_asked, stream ? &state_of(stream) : nullptr)) {}
  ~Uncaptured() { StreamState::just_asked = before_; }

 private:
  const StreamState* before_;
};

/// A new stream, for a job that may wait for the GPU. Loading all the kernels would take 10 ms.
Stream stream_without_kernels(Device device);

/// The stream that was made or wrapped with this handle, if it is alive.
Stream registered_stream(void* handle);

/// Throws StateError unless the stream accepts work.
StreamRef native(const Stream& stream);

/// Throws a StateError that names `what`, such as "a resize", if the stream is being captured.
void refuse_capture(const Stream& stream, std::string_view what);

}  // namespace tonnage::detail
