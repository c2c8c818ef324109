// The codecs of GGUF's types IQ1 to IQ3, TQ and Q1_0. blocks.hpp says what a codec is.
//
// An IQ block holds indices into a codebook (codebooks.hpp), and not a code for each number. Its
// scales are a float16 times a small odd number and a power of two. That product is exact in
// float32, so its factors can come in any order and still give ggml's bits.
#pragma once

#include <bit>
#include <cstdint>

#include "encodings/blocks.hpp"
#include "encodings/codebooks.hpp"

namespace tonnage::detail::codecs {

/// `of_block * (2 * step + 1) / Divisor`.
template <unsigned Divisor>
TONNAGE_SHARED Factors odd_multiple(float of_block, unsigned step) {
  return {scaled(times(of_block, 1.0F / Divisor), 2 * step + 1)};
}

/// A nibble in a run of bytes, each of which has its low nibble first.
TONNAGE_SHARED unsigned nibble_at(const Byte* at, unsigned index) {
  return at[index / 2] >> (index % 2 * 4) & 15;
}

/// IQ1 moves a whole point up or down by an eighth. So its codes count eighths, from -9 on.
template <unsigned Group>
struct Iq1BlockOf : BlockOf<256, Group, 9> {
  TONNAGE_SHARED static std::uint64_t moved_point(unsigned index, bool is_down) {
    return point_of<Iq1Codebook>(index) | (is_down ? 0 : in_each_byte(2));
  }
};

/// After the indices' low bytes, each group has 16 bits: three more for each of its four indices,
/// three for its scale, and the direction in which its points move.
struct Iq1S : Iq1BlockOf<32> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned group) {
    return odd_multiple<8>(half_at(at), load16(at + 34 + 2 * group) >> 12 & 7);
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    const unsigned of_group = load16(at + 34 + unit / 4 * 2);
    return moved_point(at[2 + unit] | (of_group >> (unit % 4 * 3) & 7) << 8, of_group >> 15 != 0);
  }
};

/// After the indices' low bytes, each unit has a nibble: three more bits, and its direction. Then
/// four times 16 bits each hold four groups' scales, and on top a nibble of the block's float16.
struct Iq1M : Iq1BlockOf<16> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned group) {
    const auto half = static_cast<std::uint16_t>(at[49] >> 4 | (at[51] & 0xF0) |
                                                 (at[53] >> 4 | (at[55] & 0xF0)) << 8);
    return odd_multiple<8>(half_at(reinterpret_cast<const Byte*>(&half)),
                           load16(at + 48 + group / 4 * 2) >> (group % 4 * 3) & 7);
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    const unsigned of_unit = nibble_at(at + 32, unit);
    return moved_point(at[unit] | (of_unit & 7) << 8, of_unit >= 8);
  }
};

/// The points of IQ2 and IQ3 are magnitudes below 64, and each number has a sign of its own.
template <unsigned Group>
struct SignedBlockOf : BlockOf<256, Group, 64> {
  /// Bit i of `signs` is set if number i is negative.
  TONNAGE_SHARED static std::uint64_t with_signs(std::uint64_t magnitudes, Byte signs) {
    const std::uint64_t negative = spread(signs);
    return ((magnitudes | in_each_byte(64)) ^ negative * 127) + negative;
  }

  /// The lowest seven of `bits` are signs. The eighth sign makes the count of negative ones even.
  TONNAGE_SHARED static std::uint64_t with_seven_signs(std::uint64_t magnitudes, unsigned bits) {
    const unsigned seven = bits & 127;
#ifdef __CUDA_ARCH__
    const int count = __popc(seven);
#else
    const int count = std::popcount(seven);
#endif
    return with_signs(magnitudes, static_cast<Byte>(seven | count << 7));
  }
};

/// Each group has four indices, and then 32 bits: seven signs for each unit, and the scale.
struct Iq2Xxs : SignedBlockOf<32> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned group) {
    return odd_multiple<8>(half_at(at), at[9 + 8 * group] >> 4);
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    const Byte* const group = at + 2 + unit / 4 * 8;
    return with_seven_signs(point_of<Iq2XxsCodebook>(group[unit % 4]),
                            load32(group + 4) >> (unit % 4 * 7));
  }
};

/// Each unit has an index of nine bits, and seven signs. The scales follow.
struct Iq2Xs : SignedBlockOf<16> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned group) {
    return odd_multiple<8>(half_at(at), nibble_at(at + 66, group));
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    const unsigned of_unit = load16(at + 2 + 2 * unit);
    return with_seven_signs(point_of<Iq2XsCodebook>(of_unit & 511), of_unit >> 9);
  }
};

/// The indices' low bytes, the signs, two more bits for each index, and the scales.
struct Iq2S : SignedBlockOf<16> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned group) {
    return odd_multiple<8>(half_at(at), nibble_at(at + 74, group));
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    const unsigned high = at[66 + unit / 4] >> (unit % 4 * 2) & 3;
    return with_signs(point_of<Iq2SCodebook>(at[2 + unit] | high << 8), at[34 + unit]);
  }
};

/// A unit of IQ3 is two points of four numbers.
template <class Book>
TONNAGE_SHARED std::uint64_t two_points_of(unsigned first, unsigned second) {
  return point_of<Book>(first) | std::uint64_t{point_of<Book>(second)} << 32;
}

/// The indices, and then 32 bits for each group, which hold the same as in IQ2_XXS.
struct Iq3Xxs : SignedBlockOf<32> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned group) {
    return odd_multiple<4>(half_at(at), at[69 + 4 * group] >> 4);
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return with_seven_signs(two_points_of<Iq3XxsCodebook>(at[2 + 2 * unit], at[3 + 2 * unit]),
                            load32(at + 66 + unit / 4 * 4) >> (unit % 4 * 7));
  }
};

/// The indices' low bytes, one more bit for each index, the signs, and the scales.
struct Iq3S : SignedBlockOf<32> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned group) {
    return odd_multiple<1>(half_at(at), nibble_at(at + 106, group));
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    const unsigned high = at[66 + unit / 4] >> (unit % 4 * 2);
    return with_signs(two_points_of<Iq3SCodebook>(at[2 + 2 * unit] | (high & 1) << 8,
                                                  at[3 + 2 * unit] | (high & 2) << 7),
                      at[74 + unit]);
  }
};

/// A byte is a fraction of 256, and its first digits in base 3 are codes. The first 32 bytes hold
/// five runs of 32 numbers, the next 16 five runs of 16, and the last four hold four runs of four.
struct Tq1Type0 : BlockOf<256, 256, 1> {
  /// A digit of each of four bytes. Every other byte is set aside, to leave room for the products.
  TONNAGE_SHARED static std::uint64_t digits(const Byte* at, unsigned place) {
    constexpr std::uint64_t powers_of_three = 0x511B090301;
    constexpr std::uint32_t even = 0x00FF00FF;
    const std::uint32_t power = powers_of_three >> (8 * place) & 255;
    const std::uint32_t bytes = load32(at);
    return (((bytes & even) * power & even) * 3 >> 8 & even) |
           (((bytes >> 8 & even) * power & even) * 3 & ~even);
  }
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned /*group*/) {
    return {half_at(at + 52)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    const bool is_two_runs = unit >= 30;
    const Byte* const first = at + (is_two_runs  ? 48
                                    : unit >= 20 ? 32 + unit % 2 * 8
                                                 : unit % 4 * 8);
    const unsigned place = is_two_runs ? unit % 2 * 2 : unit >= 20 ? unit / 2 - 10 : unit / 4;
    return digits(first, place) |
           digits(is_two_runs ? first : first + 4, is_two_runs ? place + 1 : place) << 32;
  }
};

struct Tq2Type0 : BlockOf<256, 256, 1> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned /*group*/) {
    return {half_at(at + 64)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return pairs_of_256(at, unit);
  }
};

/// A bit for each number: the scale if it is set, and otherwise the scale's negative.
struct Q1Type0 : BlockOf<128, 128, 1> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned /*group*/) {
    return {half_at(at)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return spread(at[2 + unit]) << 1;
  }
};

}  // namespace tonnage::detail::codecs
