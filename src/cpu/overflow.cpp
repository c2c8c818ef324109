#include "cpu/overflow.hpp"

#include <cmath>
#include <cstring>

#include "core/dtype_traits.hpp"

namespace tonnage::cpu {
namespace {

using detail::FloatFormat;
using detail::layout;

/// Of a normal magnitude.
double value_of(std::uint64_t bits, FloatFormat format) {
  const std::uint64_t unit = format.smallest_normal();
  return std::ldexp(static_cast<double>(unit + bits % unit),
                    static_cast<int>(bits / unit) - format.bias() - format.mantissa_bits);
}

std::uint64_t largest(FloatFormat format) {
  return format.overflow() - (format.has_infinity ? 1 : 0);
}

template <class Bits>
bool any_within(const Span& elements, std::uint64_t first, std::uint64_t count) {
  constexpr auto magnitude = static_cast<Bits>(static_cast<Bits>(~Bits{0}) >> 1);
  const auto* const data = static_cast<const std::byte*>(elements.data());
  const auto low = static_cast<Bits>(first);
  const auto high = static_cast<Bits>(first + count);
  // Signs of differences in place of comparisons, so that every SIMD level can take the loop.
  Bits signs = 0;
  for (std::size_t at = 0, end = elements.nbytes(); at < end; at += sizeof(Bits)) {
    Bits bits = 0;
    std::memcpy(&bits, data + at, sizeof(Bits));
    bits &= magnitude;
    signs |= static_cast<Bits>(static_cast<Bits>(bits - low) ^ static_cast<Bits>(bits - high));
  }
  return signs > magnitude;
}

}  // namespace

bool OverflowWatch::can_overflow(DType to, DType from) {
  const FloatFormat narrow = layout(to).format;
  const FloatFormat wide = layout(from).format;
  return layout(to).is_float() && layout(from).is_float() &&
         value_of(largest(wide), wide) > value_of(largest(narrow), narrow);
}

OverflowWatch::OverflowWatch(DType to, DType from) {
  const FloatFormat narrow = layout(to).format;
  const FloatFormat wide = layout(from).format;
  const double top = value_of(largest(narrow), narrow);
  const double tie = top + (top - value_of(largest(narrow) - 1, narrow)) / 2;
  const bool tie_overflows = largest(narrow) % 2 != 0;
  std::uint64_t fits = wide.smallest_normal();
  for (first_ = wide.overflow(); first_ - fits > 1;) {
    const std::uint64_t middle = fits + (first_ - fits) / 2;
    const double value = value_of(middle, wide);
    (value > tie || (value == tie && tie_overflows) ? first_ : fits) = middle;
  }
  // An infinity overflows only where it can't stay one.
  count_ = wide.overflow() - first_ + (narrow.has_infinity ? 0 : 1);
}

void OverflowWatch::scan(const Span& elements) {
  constexpr std::array scans{any_within<std::uint8_t>, any_within<std::uint16_t>,
                             any_within<std::uint32_t>, any_within<std::uint64_t>};
  if (!seen_ &&
      scans.at(std::countr_zero(layout(elements.dtype()).part_size))(elements, first_, count_)) {
    seen_ = true;
  }
}

}  // namespace tonnage::cpu
