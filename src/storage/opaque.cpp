#include "storage/opaque.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <tonnage/error.hpp>

#include "core/sizes.hpp"
#include "core/text.hpp"

namespace tonnage::detail {
namespace {

/// Of one element, or 0 for any other name.
std::size_t bits_of(std::string_view name) {
  constexpr std::array<std::pair<std::string_view, std::size_t>, 6> dtypes{{
      {"F4", 4},
      {"F6_E2M3", 6},
      {"F6_E3M2", 6},
      {"F8_E8M0", 8},
      {"F8_E4M3FNUZ", 8},
      {"F8_E5M2FNUZ", 8},
  }};
  for (const auto& [known, bits] : dtypes) {
    if (name == known) {
      return bits;
    }
  }
  return 0;
}

}  // namespace

bool is_opaque_dtype(std::string_view name) { return bits_of(name) != 0; }

Shape byte_shape(const Opaque& opaque) {
  const std::size_t bits = bits_of(opaque.dtype);
  if (bits == 0) {
    throw ValueError(
        fmt::format("{} is not a dtype that is carried as bytes", quote(opaque.dtype)));
  }
  const auto count = element_count(opaque.shape, DType::uint8);
  if (!count) {
    throw ValueError(fmt::format("shape {} overflows the limit of 2^63 - 1 bytes", opaque.shape));
  }
  const auto is_whole = [&](std::size_t length) { return length % 8 * bits % 8 == 0; };
  const auto in_bytes = [&](std::size_t length) {
    return length / 8 * bits + length % 8 * bits / 8;
  };
  if (!is_whole(*count)) {
    throw ValueError(fmt::format("shape {} of {} ends within a byte", opaque.shape, opaque.dtype));
  }
  Shape shape = opaque.shape;
  if (!shape.empty()) {
    if (!is_whole(shape.back())) {
      shape = {*count};
    }
    shape.back() = in_bytes(shape.back());
  }
  return shape;
}

void refuse_converting(const std::optional<Opaque>& opaque, DType to, std::string_view what) {
  if (opaque && to != DType::uint8) {
    throw TypeError(fmt::format("{} holds {}, which is carried as uint8 and can't become {}", what,
                                opaque->dtype, name(to)));
  }
}

}  // namespace tonnage::detail
