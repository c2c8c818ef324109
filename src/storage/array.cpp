#include <fmt/format.h>
#include <fmt/ranges.h>

#include <tonnage/array.hpp>
#include <tonnage/error.hpp>

#include "core/sizes.hpp"
#include "storage/opaque.hpp"

namespace tonnage {
namespace {

std::size_t elements_in(const Shape& shape, DType dtype) {
  const auto count = detail::element_count(shape, dtype);
  if (!count) {
    throw ValueError(
        fmt::format("shape {} of {} overflows the limit of 2^63 - 1 bytes", shape, name(dtype)));
  }
  return *count;
}

}  // namespace

Array::Array(const Shape& shape, DType dtype, Device device, const Stream& stream)
    : Array(Storage(elements_in(shape, dtype), dtype, device, stream), shape) {}

Array::Array(const Storage& storage, Shape shape)
    : storage_(storage.view(storage.dtype())), shape_(std::move(shape)) {
  if (const std::size_t count = elements_in(shape_, dtype()); count != size()) {
    throw ValueError(
        fmt::format("shape {} has {} elements, but the storage has {}", shape_, count, size()));
  }
}

Array Array::from_bytes(const Storage& bytes, Opaque opaque) {
  Array array(bytes.view(DType::uint8), detail::byte_shape(opaque));
  array.opaque_ = std::move(opaque);
  return array;
}

Array Array::to(Device device, DType dtype, const Stream& stream) const {
  detail::refuse_converting(opaque_, dtype, "this array");
  return over(storage_.to(device, dtype, stream));
}

Array Array::over(const Storage& storage) const {
  Array array(storage, shape_);
  array.opaque_ = opaque_;
  return array;
}

}  // namespace tonnage
