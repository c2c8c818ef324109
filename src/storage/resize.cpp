// Storage::resize and Storage::reserve.
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>

#include "core/stream_state.hpp"
#include "memory/growth.hpp"
#include "storage/body.hpp"
#include "storage/change.hpp"

namespace tonnage {
namespace {

using detail::byte_size;
using detail::Change;

constexpr const char* way_past_a_view = "reserve room beforehand to let it grow";

void move_elements(Change& change, detail::StorageBody& body, std::size_t size, memory::Room room,
                   const Stream& stream) {
  change.move_to(std::make_unique<memory::Block>(body.block->allocator(),
                                                 byte_size(size, body.dtype), stream, room),
                 size, stream);
}

}  // namespace

void Storage::resize(std::size_t size, const Stream& stream) const {
  detail::StorageBody& body = *body_;
  Change change(body, "resize", way_past_a_view);
  detail::refuse_capture(stream, "a resize");
  const std::size_t bytes = byte_size(size, body.dtype);
  if (size < body.size || bytes > body.block->promised_bytes()) {
    change.exclude();
  }
  if (size != body.size && !body.block->resize_in_place(bytes, stream)) {
    try {
      move_elements(change, body, size, {size > body.size ? memory::room_to_grow(bytes) : 0, false},
                    stream);
    } catch (const OutOfMemoryError&) {
      if (size > body.size) {  // A smaller size fits where it is.
        throw;
      }
    }
  }
  body.size = size;
}

void Storage::reserve(std::size_t max_size, const Stream& stream) const {
  detail::StorageBody& body = *body_;
  Change change(body, "resize", way_past_a_view);
  detail::refuse_capture(stream, "a resize");
  const std::size_t bytes = byte_size(max_size, body.dtype);
  if (!body.block->promise(bytes)) {
    change.exclude();
    move_elements(change, body, body.size, {bytes, true}, stream);
  }
}

}  // namespace tonnage
