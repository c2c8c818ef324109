#include <fmt/format.h>
#include <fmt/ranges.h>

#include <tonnage/array.hpp>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>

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

Array::Array(const Storage& storage, Shape shape) : storage_(storage.view(storage.dtype())) {
  describe({&Encoding::of(dtype()), std::move(shape)});
}

Array::Array(const Storage& bytes, const Shape& numbers, const Encoding& encoding)
    : storage_(bytes.view(encoding.dtype)) {
  std::optional<Opaque> opaque;
  if (!encoding.is_plain) {
    opaque = Opaque{std::string(encoding.name), numbers};
  }
  describe({&encoding, encoding.shape_in_memory(numbers), std::move(opaque)});
}

Array Array::to(Device device, DType dtype, const Stream& stream) const {
  const Encoding& converted = encoding().converted_to(dtype);
  return {storage_.to(device, dtype, stream), shape_of_numbers(), converted};
}

void Array::describe(Description described) {
  if (const std::size_t count = elements_in(described.shape, dtype()); count != size()) {
    throw ValueError(fmt::format("shape {} has {} elements, but the storage has {}",
                                 described.shape, count, size()));
  }
  description_ = std::make_shared<Description>(std::move(described));
}

const Array::Description& Array::description() const noexcept {
  static const Description none{&Encoding::of(DType::uint8)};
  return description_ ? *description_ : none;
}

}  // namespace tonnage
