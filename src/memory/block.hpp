#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <tonnage/allocator.hpp>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/span.hpp>
#include <vector>

#include "core/fence.hpp"

namespace tonnage::memory {

class PagePool;

/// Addresses for a block to grow into.
struct Room {
  std::size_t bytes = 0;
  /// Then an allocator that can't set addresses aside is asked for all the memory.
  bool promised = false;
};

/// A call's stream, and what the call has learned, so that for many blocks it asks the driver once.
class Call {
 public:
  explicit Call(const Stream& stream) : stream_(stream) {}

  const Stream& stream() const { return stream_; }
  bool is_captured();
  /// Orders the call after the work queued so far on another stream.
  void follow(const Stream& other);

 private:
  const Stream& stream_;
  std::optional<bool> captured_;
  std::array<std::uint64_t, 8> followed_{};  // By a hash of the stream's id.
};

/// Owns one allocation, and gives it back only in step with the streams and graphs that used it.
class Block : detail::Immovable {
 public:
  /// The block belongs to `stream`, or without one to the legacy default stream.
  Block(std::shared_ptr<Allocator> allocator, std::size_t bytes, const Stream& stream,
        Room room = {});
  /// Doesn't wait.
  ~Block();

  /// Makes an empty block the owner of `memory`, unless it throws. With a deleter, that gets the
  /// memory once all work on it is done, and the allocator never sees it.
  void adopt(const Span& memory, std::function<void(void*)> deleter, const Stream& stream);

  /// Gives an empty block memory that a GPU's pool has ready for `stream`, if it has. It waits for
  /// no stream, and runs no deleter.
  bool take_ready(std::size_t bytes, const Stream& stream);

  std::byte* data() const { return data_; }
  Device device() const { return device_; }
  const std::shared_ptr<Allocator>& allocator() const { return allocator_; }

  /// Call this before `transfer` works on the block. It remembers the call's stream, or without one
  /// waits for the streams that it remembers.
  void order(Call& call) { call.stream() ? remember(call, false) : wait_for_streams(call); }
  void order(const Stream& stream) {
    Call call(stream);
    order(call);
  }
  /// Remembers a stream on which the caller may queue work of its own at any time.
  void declare(const Stream& stream) {
    Call call(stream);
    remember(call, true);
  }
  /// Declares `consumer`, and makes it wait for the work on the block's other streams.
  void hand_over(const Stream& consumer);
  /// For a block's last owner: makes `stream` wait for the block's streams and take their place, so
  /// that the allocator can reuse the memory on `stream` at once. It does nothing during a capture.
  void move_home(const Stream& stream);
  /// Makes the first work on any other stream follow that on the block's own.
  void follow_home() { follows_home_ = true; }
  bool is_in_a_graph();
  /// Those on which work on the block may be queued.
  std::vector<Stream> streams();

  /// Up to this size, `resize_in_place` succeeds while there is memory.
  std::size_t promised_bytes() const { return promised_bytes_; }
  /// False if the block hasn't that much room.
  bool promise(std::size_t bytes);
  bool resize_in_place(std::size_t bytes, const Stream& stream);

 private:
  struct Use {
    Stream stream;
    bool declared;
  };

  void choose_home(const Stream& stream);
  void allocate(Room room);
  void remember(Call& call, bool declared);
  void wait_for_streams(Call& call);
  void release();
  void release_after_its_work();

  std::shared_ptr<Allocator> allocator_;
  Device device_;
  PagePool* gpu_pool_;  // The allocator, if it is one.
  std::size_t bytes_;   // As the allocator knows it.
  std::size_t room_bytes_ = 0;
  std::size_t promised_bytes_ = 0;
  std::byte* data_ = nullptr;
  std::function<void(void*)> deleter_;
  Stream home_;  // None for pageable memory, which queued work never touches.

  std::mutex mutex_;
  std::vector<Use> others_;
  detail::Fences graphs_;
  /// Set while its only graph is the one in whose capture a pool gave it. That pool knows of it.
  bool is_graphs_own_ = false;
  /// Usable on any stream, as one made without a stream is, while work on its last owner's data
  /// may still be queued on its own.
  bool follows_home_ = false;
};

}  // namespace tonnage::memory
