#include "formats/cursor.hpp"

#include <algorithm>
#include <tonnage/interop/sizes.hpp>

#include "formats/common.hpp"

namespace tonnage::formats {

std::string_view Cursor::take(std::size_t bytes) {
  if (bytes > bytes_left()) {
    refuse_truncated(what_, offset_ + std::min(bytes, detail::max_bytes), file_.size());
  }
  if (offset_ < buffer_offset_ || offset_ + bytes > buffer_offset_ + buffer_.size()) {
    // After a jump, the next one is likely to come soon. Reads grow while they follow each other.
    const bool follows = offset_ - buffer_offset_ <= buffer_.size();
    const std::size_t ahead = follows
                                  ? std::clamp(8 * buffer_.size(), detail::kib, 64 * detail::kib)
                                  : bytes_after_a_jump;
    buffer_ = file_.read_text(offset_, std::min(std::max(bytes, ahead), bytes_left()));
    buffer_offset_ = offset_;
  }
  return std::string_view(buffer_).substr(std::exchange(offset_, offset_ + bytes) - buffer_offset_,
                                          bytes);
}

}  // namespace tonnage::formats
