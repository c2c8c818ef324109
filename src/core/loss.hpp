// What a conversion between floats can lose, beyond rounding.
//
// A value overflows if it is too large for the new dtype, and vanishes if it is so small that it
// rounds to zero. Both show in the source's bits, because magnitudes sort as their bits do. So a
// conversion kernel, on the host or on a GPU, compares the bits that it has loaded anyway with the
// bounds here, and notes what it saw in the tensor's ConversionLosses.
#pragma once

#include <bit>
#include <cstdint>
#include <tonnage/interop/conversion_losses.hpp>
#include <tonnage/interop/dtype_traits.hpp>

namespace tonnage::detail {

/// What a kernel has seen of some elements, as bits that combine with `|`.
enum Seen : unsigned { seen_nonzero = 1, seen_survivor = 2, seen_overflow = 4 };

/// Magnitudes in the source's format, as bits.
struct LossBounds {
  std::uint64_t vanishes_up_to = 0;
  /// The half-open range that overflows. It includes infinity only if the new format has none.
  std::uint64_t overflow_begin = 0;
  std::uint64_t overflow_end = 0;
  /// The lowest finite value, with its sign. Masks use it for minus infinity, so it may become
  /// that. 0 if the new format has no infinity.
  std::uint64_t mask_value = 0;

  constexpr bool can_overflow() const { return overflow_begin != overflow_end; }
  constexpr bool can_lose() const { return vanishes_up_to != 0 || can_overflow(); }
};

/// The value of a finite magnitude.
constexpr double magnitude_value(std::uint64_t bits, FloatFormat format) {
  if (format.mantissa_bits == float_format<double>.mantissa_bits) {
    return std::bit_cast<double>(bits);
  }
  const std::uint64_t unit = format.smallest_normal();
  const std::uint64_t exponent = bits < unit ? 1 : bits / unit;
  const auto last_place =
      std::bit_cast<double>((exponent + 1023 - format.bias() - format.mantissa_bits) << 52);
  return static_cast<double>(bits < unit ? bits : unit + bits % unit) * last_place;
}

/// Nothing can be lost unless both formats are floats.
constexpr LossBounds loss_bounds(FloatFormat to, FloatFormat from) {
  if (to.exponent_bits == 0 || to.mantissa_bits == float_format<double>.mantissa_bits ||
      !from.has_infinity) {
    return {};
  }
  const std::uint64_t infinity = from.overflow();
  const auto first_magnitude = [&](auto holds) {
    std::uint64_t low = 0;
    std::uint64_t high = infinity;
    while (high - low > 1) {
      const std::uint64_t middle = low + (high - low) / 2;
      (holds(magnitude_value(middle, from)) ? high : low) = middle;
    }
    return high;
  };
  const std::uint64_t largest = to.overflow() - (to.has_infinity ? 1 : 0);
  const double top = magnitude_value(largest, to);
  const double tie = top + (top - magnitude_value(largest - 1, to)) / 2;
  const bool tie_overflows = largest % 2 != 0;
  return {first_magnitude([&](double x) { return x > magnitude_value(1, to) / 2; }) - 1,
          first_magnitude([&](double x) { return x > tie || (x == tie && tie_overflows); }),
          infinity + (to.has_infinity ? 0 : 1),
          to.has_infinity ? (from.all_ones() + 1) | (infinity - 1) : 0};
}

/// For two element types that aren't complex.
template <class To, class From>
inline constexpr LossBounds loss_bounds_of = loss_bounds(float_format<To>, float_format<From>);

template <class To, class From>
struct CanLose {
  static constexpr bool value = loss_bounds_of<Part<To>, Part<From>>.can_lose();
};

/// Whether a conversion needs watching.
inline bool can_lose(DType to, DType from) {
  static constexpr auto table = pair_table<CanLose>();
  return table.at(pair_index(to, from));
}

}  // namespace tonnage::detail
