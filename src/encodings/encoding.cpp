#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <tonnage/encoding.hpp>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>

#include "core/elements.hpp"
#include "encodings/table.hpp"

namespace tonnage {

void detail::check_encodings(const Encoding& to, const Encoding& from) {
  const Encoding* const bytes = &Encoding::of(DType::uint8);
  if (&to == &from || (to.is_plain && from.is_plain) || &to == bytes || &from == bytes) {
    return;
  }
  throw TypeError(fmt::format(
      "{} holds {}, which is carried as uint8 and can't {} {}{}",
      from.is_plain ? "the destination" : "the source", from.is_plain ? to.name : from.name,
      from.is_plain ? "be made from" : "become", from.is_plain ? from.name : to.name,
      from.codec ? "; only dequantize gives its numbers" : ""));
}

std::span<const Encoding> Encoding::all() { return detail::codecs::table.encodings; }

const Encoding* Encoding::find(std::string_view name) {
  const auto found = std::ranges::find(all(), name, &Encoding::name);
  return found != all().end() ? &*found : nullptr;
}

const Encoding& Encoding::carried(std::string_view name) {
  if (const Encoding* const encoding = find(name);
      encoding != nullptr && !encoding->is_plain &&
      name != detail::codecs::bf16_lossless.encoding.name) {
    return *encoding;
  }
  throw ValueError(fmt::format("{} is not a dtype that is carried as bytes", detail::quote(name)));
}

const Encoding& Encoding::converted_to(DType other) const {
  detail::check_encodings(of(other), *this);
  return is_plain ? of(other) : *this;
}

Shape Encoding::shape_in_memory(const Shape& numbers) const {
  const auto count = detail::element_count(numbers, dtype);
  if (!count || *count / block_numbers > detail::max_bytes / block_elements) {
    throw ValueError(
        fmt::format("shape {} of {} overflows the limit of 2^63 - 1 bytes", numbers, name));
  }
  if (*count % block_numbers != 0 || (has_scales && numbers.back() % block_numbers != 0)) {
    throw ValueError(fmt::format("shape {} of {} ends within a {}", numbers, name,
                                 has_scales ? "block" : "byte"));
  }
  Shape shape = numbers;
  if (!shape.empty()) {
    if (shape.back() % block_numbers != 0) {
      shape = {*count};
    }
    shape.back() = shape.back() / block_numbers * block_elements;
  }
  return shape;
}

Shape Encoding::shape_of_numbers(Shape in_memory) const {
  if (in_memory.empty() ? block_numbers != 1 : in_memory.back() % block_elements != 0) {
    throw ValueError(fmt::format("bytes of shape {} aren't whole blocks of {}, which have {} each",
                                 in_memory, name, block_elements));
  }
  if (!in_memory.empty()) {
    in_memory.back() = in_memory.back() / block_elements * block_numbers;
  }
  return in_memory;
}

}  // namespace tonnage
