#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <tonnage/allocator.hpp>
#include <vector>

#include "core/fence.hpp"

namespace tonnage::memory {

/// Addresses for a block to grow into.
struct Room {
  std::size_t bytes = 0;
  /// Then an allocator that can't set addresses aside is asked for all the memory.
  bool promised = false;
};

/// Owns one allocation, and gives it back only in step with the streams and graphs that used it.
class Block {
 public:
  /// The block belongs to `stream`, or without one to the legacy default stream.
  Block(std::shared_ptr<Allocator> allocator, std::size_t bytes, const Stream& stream,
        Room room = {});
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  /// Doesn't wait.
  ~Block();

  std::byte* data() const { return data_; }
  Device device() const { return device_; }
  const std::shared_ptr<Allocator>& allocator() const { return allocator_; }

  /// Call this before work on the block. It remembers `stream`, or without one waits for the
  /// streams that it remembers.
  void order(const Stream& stream) { stream ? remember(stream) : wait_for_streams(); }
  bool is_in_a_graph();

  /// Up to this size, `resize_in_place` succeeds while there is memory.
  std::size_t promised_bytes() const { return promised_bytes_; }
  /// False if the block hasn't that much room.
  bool promise(std::size_t bytes);
  bool resize_in_place(std::size_t bytes, const Stream& stream);

 private:
  void allocate(Room room);
  void remember(const Stream& stream);
  void wait_for_streams();
  void release();

  std::shared_ptr<Allocator> allocator_;
  Device device_;
  std::size_t bytes_;  // As the allocator knows it.
  std::size_t room_bytes_ = 0;
  std::size_t promised_bytes_ = 0;
  std::byte* data_ = nullptr;
  Stream home_;  // None for pageable memory, which queued work never touches.

  std::mutex mutex_;
  std::vector<Stream> others_;
  std::vector<detail::Fence> graphs_;
  /// Made without a stream, so usable on any, while legacy work on its last owner's data may
  /// still be queued.
  bool follows_legacy_ = false;
};

}  // namespace tonnage::memory
