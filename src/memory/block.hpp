#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <tonnage/allocator.hpp>
#include <vector>

namespace tonnage::memory {

/// Owns one allocation, and gives it back only in step with the streams that used it.
class Block {
 public:
  /// The block belongs to `stream`, or without one to the legacy default stream.
  Block(std::shared_ptr<Allocator> allocator, std::size_t bytes, const Stream& stream);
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

 private:
  void remember(const Stream& stream);
  void wait_for_streams();
  void release();

  std::shared_ptr<Allocator> allocator_;
  Device device_;
  std::size_t bytes_;
  std::byte* data_ = nullptr;
  Stream home_;  // None for pageable memory, which queued work never touches.

  std::mutex mutex_;
  std::vector<Stream> others_;
  /// Made without a stream, so usable on any, while legacy work on its last owner's data may
  /// still be queued.
  bool follows_legacy_ = false;
};

}  // namespace tonnage::memory
