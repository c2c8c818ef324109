#include <fmt/format.h>

#include <tonnage/error.hpp>
#include <tonnage/span.hpp>

#include "core/backend.hpp"
#include "core/dtype_traits.hpp"
#include "core/sizes.hpp"

namespace tonnage {

Span::Span(const void* data, std::size_t size, DType dtype, Device device)
    : data_(data), size_(size), dtype_(dtype), device_(detail::resolve(device)) {
  if (detail::byte_size(size, dtype) != 0 && data == nullptr) {
    throw ValueError(fmt::format("a span of {} elements has a null pointer", size));
  }
  const std::size_t alignment = detail::layout(dtype).part_size;
  if (detail::address(data) % alignment != 0) {
    throw ValueError(fmt::format("memory at {} is not aligned to the {} bytes that {} needs", data,
                                 alignment, name(dtype)));
  }
}

Span::Span(void* data, std::size_t size, DType dtype, Device device)
    : Span(static_cast<const void*>(data), size, dtype, device) {
  writable_ = true;
}

void* Span::writable_data() const {
  if (!writable_) {
    throw ValueError("can't write to a read-only span; make it from a pointer that is not const");
  }
  return const_cast<void*>(data_);
}

Span Span::subspan(std::size_t offset, std::size_t size) const {
  if (offset > size_ || size > size_ - offset) {
    throw IndexError(
        fmt::format("{} elements from index {} don't fit in a size of {}", size, offset, size_));
  }
  Span part = *this;
  part.data_ = static_cast<const std::byte*>(data_) + offset * element_size(dtype_);
  part.size_ = size;
  return part;
}

}  // namespace tonnage
