#pragma once

#include <memory>
#include <tonnage/device.hpp>
#include <tonnage/export.hpp>

namespace tonnage {

namespace detail {
struct EventState;
struct StreamState;
struct StreamAccess;
}  // namespace detail

/// A point in a stream's work, made by `Stream::record`. A default Event is already done.
class TONNAGE_API Event {
 public:
  Event() = default;

  bool done() const;
  void synchronize() const;

 private:
  friend class Stream;
  friend struct detail::StreamState;
  std::shared_ptr<const detail::EventState> state_;
};

/// A shared handle to a queue of GPU work.
///
/// A default Stream is "no stream": a call that is given it is complete when it returns.
class TONNAGE_API Stream {
 public:
  Stream() = default;
  /// A new stream, which doesn't synchronise with the legacy default stream. It lives while a
  /// handle exists or a storage remembers it.
  explicit Stream(Device device);

  static Stream legacy(Device device = Device::cuda());
  /// The calling thread's default stream. Other threads can wait for it, but can't queue on it.
  static Stream per_thread(Device device = Device::cuda());
  /// The caller's own `cudaStream_t`, which must belong to `device`. Null is the legacy stream.
  static Stream wrap(void* handle, Device device = Device::cuda());
  /// Call this before destroying a wrapped stream. It doesn't wait: storages go on to respect
  /// the work queued so far. Streams that were never wrapped are ignored.
  static void forget(void* handle);

  explicit operator bool() const noexcept { return state_ != nullptr; }
  friend bool operator==(const Stream&, const Stream&) = default;

  Device device() const;
  /// False for no stream, a forgotten stream and another thread's default stream.
  bool accepts_work() const noexcept;
  /// The `cudaStream_t`. Throws StateError unless the stream accepts work.
  void* handle() const;

  Event record() const;
  /// Makes later work on this stream wait for `event`, without blocking the caller.
  void wait(const Event& event) const;
  /// Whether all the work queued so far is known to be done. This and `synchronize` throw
  /// StateError while the stream is being captured into a CUDA graph.
  bool idle() const;
  void synchronize() const;

 private:
  friend struct detail::StreamAccess;
  static Stream over(std::shared_ptr<detail::StreamState> state);
  detail::StreamState& state() const;

  std::shared_ptr<detail::StreamState> state_;
};

}  // namespace tonnage
