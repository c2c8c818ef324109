#include "storage/resize.hpp"

#include <algorithm>
#include <tonnage/error.hpp>

#include "core/sizes.hpp"
#include "core/stream_state.hpp"
#include "memory/growth.hpp"
#include "transfer/transfer.hpp"

namespace tonnage::detail {
namespace {

using memory::Block;

/// One resize at a time.
class Change {
 public:
  Change(StorageBody& body, const Stream& stream) : body_(body) {
    if (body.fixed_as != nullptr) {
      throw StateError(std::string("can't resize ") + body.fixed_as + "; clone it first");
    }
    refuse_capture(stream, "a resize");
    if (body.changing.exchange(true)) {
      throw StateError("can't resize a storage while another call resizes it");
    }
  }
  Change(const Change&) = delete;
  Change& operator=(const Change&) = delete;

  ~Change() {
    if (exclusive_) {
      body_.leases = 0;
    }
    body_.changing = false;
  }

  /// Keeps every other user out.
  void exclude() {
    std::ptrdiff_t leases = 0;
    exclusive_ = body_.leases.compare_exchange_strong(leases, StorageBody::resizing);
    if (!exclusive_) {
      throw StateError(
          "can't resize a storage while a view, an Array or a running call uses it; call reserve() "
          "beforehand to let it grow");
    }
    if (body_.block->is_in_a_graph()) {
      throw StateError("can't resize a storage while a CUDA graph uses it");
    }
  }

  void move(std::size_t size, memory::Room room, const Stream& stream) {
    block_ = std::make_unique<Block>(body_.block->allocator(), byte_size(size, body_.dtype), stream,
                                     room);
    const auto kept = [&](Block& block) {
      block.order(stream);
      return Span(block.data(), std::min<std::size_t>(size, body_.size), body_.dtype, body_.device);
    };
    transfer::copy(kept(*block_), kept(*body_.block), stream);
    body_.data = block_->data();
    body_.block.swap(block_);
  }

 private:
  StorageBody& body_;
  bool exclusive_ = false;
  std::unique_ptr<Block> block_;  // The old one is freed after the storage is usable again.
};

}  // namespace

void resize(StorageBody& body, std::size_t size, const Stream& stream) {
  Change change(body, stream);
  const std::size_t bytes = byte_size(size, body.dtype);
  if (size < body.size || bytes > body.block->promised_bytes()) {
    change.exclude();
  }
  if (size != body.size && !body.block->resize_in_place(bytes, stream)) {
    try {
      change.move(size, {size > body.size ? memory::room_to_grow(bytes) : 0, false}, stream);
    } catch (const OutOfMemoryError&) {
      if (size > body.size) {  // A smaller size fits where it is.
        throw;
      }
    }
  }
  body.size = size;
}

void reserve(StorageBody& body, std::size_t max_size, const Stream& stream) {
  Change change(body, stream);
  const std::size_t bytes = byte_size(max_size, body.dtype);
  if (!body.block->promise(bytes)) {
    change.exclude();
    change.move(body.size, {bytes, true}, stream);
  }
}

}  // namespace tonnage::detail
