// What the bytes of each codec stand for. The host's kernels and the GPU's share this code, and
// differ only in how they turn eight codes into floats.
//
// A **unit** is eight neighbouring numbers of a row. Its codes come as the bytes of one 64-bit
// word, or as the nibbles of a 32-bit one. Each operation on floats is rounded by itself, as the
// formats' own decoders do, so none may be fused with the next.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>

#include "core/quantised.hpp"

#ifdef __CUDACC__
#define TONNAGE_SHARED __host__ __device__ __forceinline__
#else
#define TONNAGE_SHARED [[gnu::always_inline]] inline
#endif

namespace tonnage::detail::codecs {

using Byte = std::uint8_t;

inline constexpr unsigned unit_size = 8;
/// A kernel may read this far past a plane that isn't of GGUF's blocks, to fill a last unit.
inline constexpr std::size_t overread_bytes = 32;

TONNAGE_SHARED const Byte* bytes_at(std::uintptr_t address) {
  return reinterpret_cast<const Byte*>(address);  // NOLINT(*-int-to-ptr)
}

// Loads take any alignment. A GPU has only aligned ones, so it shifts the words that hold the
// bytes.

TONNAGE_SHARED std::uint32_t load32(const Byte* at) {
#ifdef __CUDA_ARCH__
  const unsigned shift = reinterpret_cast<std::uintptr_t>(at) % 4;
  const auto* const words = reinterpret_cast<const std::uint32_t*>(at - shift);
  return __funnelshift_r(__ldg(words), shift != 0 ? __ldg(words + 1) : 0, 8 * shift);
#else
  std::uint32_t word = 0;
  std::memcpy(&word, at, sizeof(word));
  return word;
#endif
}

TONNAGE_SHARED std::uint64_t load64(const Byte* at) {
  return load32(at) | std::uint64_t{load32(at + 4)} << 32;
}

TONNAGE_SHARED std::uint32_t load16(const Byte* at) { return at[0] | std::uint32_t{at[1]} << 8; }

TONNAGE_SHARED float as_float(std::uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

/// The host's compiler is told not to fuse, and nvcc never fuses this.
TONNAGE_SHARED float times(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

template <class Integer>
TONNAGE_SHARED float scaled(float scale, Integer count) {
  return times(scale, static_cast<float>(count));
}

/// The value of a small float's bits without its sign, if the largest exponent were like any other.
template <unsigned MantissaBits, unsigned Bias>
TONNAGE_SHARED float magnitude_of(std::uint32_t bits) {
  return bits >> MantissaBits == 0 ? scaled(as_float((128 - Bias - MantissaBits) << 23), bits)
                                   : as_float((bits << (23 - MantissaBits)) + ((127 - Bias) << 23));
}

TONNAGE_SHARED float half_at(const Byte* at) {
  const std::uint32_t bits = load16(at);
#ifdef __CUDA_ARCH__
  float value = 0;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<std::uint16_t>(bits)));
  return value;
#else
  const std::uint32_t rest = bits & 0x7FFF;
  const float magnitude =
      rest >= 0x7C00 ? as_float(0x7F800000 | rest << 13) : magnitude_of<10, 15>(rest);
  return as_float(std::bit_cast<std::uint32_t>(magnitude) | (bits & 0x8000) << 16);
#endif
}

/// What a code stands for, before its zero point and its scale.
enum class Code { integer, table, e4m3, e5m2 };

struct Factors {
  float scale;
  /// Added last, by the codecs that have one.
  float offset = 0;
};

TONNAGE_SHARED std::uint64_t in_each_byte(std::uint64_t byte) { return byte * 0x0101010101010101; }

/// A field of each of eight bytes.
TONNAGE_SHARED std::uint64_t fields(const Byte* at, unsigned shift, unsigned mask) {
  return load64(at) >> shift & in_each_byte(mask);
}

/// Bit i of a byte becomes byte i.
TONNAGE_SHARED std::uint64_t spread(Byte bits) {
  return ((in_each_byte(bits) & 0x8040201008040201) + in_each_byte(0x7F)) >> 7 & in_each_byte(1);
}

/// One of four units in 16 bytes, whose low nibbles come before their high ones.
TONNAGE_SHARED std::uint64_t nibbles_of_32(const Byte* at, unsigned unit) {
  return fields(at + unit % 2 * 8, unit / 2 * 4, 15);
}

/// A block of `Numbers`, in which each `Group` of them has its own factors.
template <unsigned Numbers, unsigned Group, unsigned Zero, bool HasOffset = false>
struct BlockOf {
  static constexpr unsigned numbers = Numbers;
  static constexpr unsigned group = Group;
  static constexpr float zero = Zero;
  static constexpr bool has_offset = HasOffset;
  static constexpr Code code = Code::integer;
};

template <unsigned Numbers, unsigned Group>
struct TableBlockOf : BlockOf<Numbers, Group, 0> {
  static constexpr Code code = Code::table;
};

/// Each has `factors(block, group)` and `codes(block, unit)`, which count within the block.
template <Codec>
struct Block;

template <>
struct Block<Codec::q4_0> : BlockOf<32, 32, 8> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned /*group*/) {
    return {half_at(at)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return nibbles_of_32(at + 2, unit);
  }
};

template <>
struct Block<Codec::q4_1> : BlockOf<32, 32, 0, true> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned /*group*/) {
    return {half_at(at), half_at(at + 2)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return nibbles_of_32(at + 4, unit);
  }
};

template <>
struct Block<Codec::q5_0> : BlockOf<32, 32, 16> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned /*group*/) {
    return {half_at(at)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return nibbles_of_32(at + 6, unit) | spread(at[2 + unit]) << 4;
  }
};

template <>
struct Block<Codec::q5_1> : Block<Codec::q4_1> {
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return Block<Codec::q5_0>::codes(at + 2, unit);
  }
};

template <>
struct Block<Codec::q8_0> : BlockOf<32, 32, 128> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned /*group*/) {
    return {half_at(at)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return load64(at + 2 + 8 * unit) ^ in_each_byte(128);
  }
};

/// One of 32 units in 64 bytes. Each half holds four runs of 32 numbers, two bits apart.
TONNAGE_SHARED std::uint64_t pairs_of_256(const Byte* at, unsigned unit) {
  return fields(at + unit / 16 * 32 + unit % 4 * 8, unit / 4 % 4 * 2, 3);
}

/// One of 32 units in 32 bytes, which hold eight runs of 32 numbers, a bit apart.
TONNAGE_SHARED std::uint64_t bits_of_256(const Byte* at, unsigned unit) {
  return fields(at + unit % 4 * 8, unit / 4, 1);
}

template <>
struct Block<Codec::q2_k> : BlockOf<256, 16, 0, true> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned group) {
    return {scaled(half_at(at + 80), at[group] & 15), -scaled(half_at(at + 82), at[group] >> 4)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return pairs_of_256(at + 16, unit);
  }
};

template <>
struct Block<Codec::q3_k> : BlockOf<256, 16, 4> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned group) {
    const int low = at[96 + group % 8] >> (group / 8 * 4) & 15;
    const int high = at[104 + group % 4] >> (group / 4 * 2) & 3;
    return {scaled(half_at(at + 108), (low | high << 4) - 32)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return pairs_of_256(at + 32, unit) | bits_of_256(at, unit) << 2;
  }
};

template <>
struct Block<Codec::q4_k> : BlockOf<256, 32, 0, true> {
  /// Twelve bytes hold eight scales and eight minima of six bits.
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned group) {
    const Byte* const packed = at + 4 + group % 4;
    const int scale = group < 4 ? packed[0] & 63 : (packed[8] & 15) | packed[0] >> 6 << 4;
    const int least = group < 4 ? packed[4] & 63 : packed[8] >> 4 | packed[4] >> 6 << 4;
    return {scaled(half_at(at), scale), -scaled(half_at(at + 2), least)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return fields(at + 16 + unit / 8 * 32 + unit % 4 * 8, unit / 4 % 2 * 4, 15);
  }
};

template <>
struct Block<Codec::q5_k> : Block<Codec::q4_k> {
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return Block<Codec::q4_k>::codes(at + 32, unit) | bits_of_256(at + 16, unit) << 4;
  }
};

template <>
struct Block<Codec::q6_k> : BlockOf<256, 16, 32> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned group) {
    return {scaled(half_at(at + 208), static_cast<std::int8_t>(at[192 + group]))};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return fields(at + unit / 16 * 64 + unit % 8 * 8, unit / 8 % 2 * 4, 15) |
           pairs_of_256(at + 128, unit) << 4;
  }
};

template <>
struct Block<Codec::iq4_nl> : TableBlockOf<32, 32> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned /*group*/) {
    return {half_at(at)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return nibbles_of_32(at + 2, unit);
  }
};

template <>
struct Block<Codec::iq4_xs> : TableBlockOf<256, 32> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned group) {
    const int low = at[4 + group / 2] >> (group % 2 * 4) & 15;
    const int high = at[2 + group / 4] >> (group % 4 * 2) & 3;
    return {scaled(half_at(at), (low | high << 4) - 32)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return nibbles_of_32(at + 8 + unit / 4 * 16, unit % 4);
  }
};

// The next two have twice E2M1's values in their table, and so half of the scale.

template <>
struct Block<Codec::mxfp4> : TableBlockOf<32, 32> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned /*group*/) {
    return {as_float(at[0] < 2 ? 0x00200000U << at[0] : (at[0] - 1U) << 23)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return nibbles_of_32(at + 1, unit);
  }
};

template <>
struct Block<Codec::nvfp4> : TableBlockOf<64, 16> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned group) {
    return {at[group] == 0x7F ? 0 : magnitude_of<3, 8>(at[group] & 0x7FU)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return fields(at + 4 + unit / 2 * 8, unit % 2 * 4, 15);
  }
};

// NOLINTBEGIN(*-c-style-cast): it takes the template's argument for a cast.
template <Codec C>
inline constexpr bool has_blocks = C < Codec::e4m3;
template <Codec C>
inline constexpr bool has_nibbles = C >= Codec::e2m1;

/// For the codecs that have planes of scales.
template <Codec C>
inline constexpr Code code_of = C == Codec::e4m3                         ? Code::e4m3
                                : C == Codec::e5m2                       ? Code::e5m2
                                : C == Codec::e2m1 || C == Codec::table4 ? Code::table
                                                                         : Code::integer;
// NOLINTEND(*-c-style-cast)

/// What one of the 16 codes of a table stands for.
template <Codec C>
TONNAGE_SHARED float table_entry(const Quantised& weight, unsigned code) {
  if constexpr (C == Codec::table4) {
    return weight.table.cell_bytes != 0 ? as_float(load32(bytes_at(weight.table.start) + 4 * code))
                                        : table_entry<Codec::e2m1>(weight, code);
  } else if constexpr (C == Codec::iq4_nl || C == Codec::iq4_xs) {
    // From -127 to 113, a byte each.
    const std::uint64_t bytes = code < 8 ? 0xF6EADDCFBFAD9881 : 0x7159453526190D01;
    return static_cast<std::int8_t>(bytes >> (code % 8 * 8));
  } else {
    constexpr unsigned bias = C == Codec::e2m1 ? 1 : 0;
    const float magnitude = magnitude_of<1, bias>(code % 8);
    const bool signs_zero = C == Codec::e2m1 && weight.has_negative_zero;
    return code > 8 || (code == 8 && signs_zero) ? -magnitude : magnitude;
  }
}

/// The bit at which a word holds one of its unit's codes.
template <Codec C>
TONNAGE_SHARED unsigned shift_of(unsigned number) {
  return 4 * (C == Codec::awq      ? number / 2 + number % 2 * 4
              : C == Codec::table4 ? number ^ 1
                                   : number);
}

// Rows and columns count from the first of a weight that has at most 2^30 of each.

/// The divisor is nearly always a power of two.
TONNAGE_SHARED unsigned quotient(unsigned number, unsigned divisor) {
#ifdef __CUDA_ARCH__
  const int shift = 31 - __clz(static_cast<int>(divisor));
#else
  const int shift = std::countr_zero(divisor);
#endif
  return divisor == 1U << shift ? number >> shift : number / divisor;
}

TONNAGE_SHARED const Byte* row_of(const Plane& plane, unsigned row) {
  return bytes_at(plane.start +
                  quotient(plane.first_row + row, plane.cell_rows) * plane.row_stride);
}

TONNAGE_SHARED unsigned cell_of(const Plane& plane, unsigned column) {
  return quotient(plane.first_column + column, plane.cell_columns);
}

/// Where a unit's codes lie in their row. In GGUF's blocks, that is only roughly so.
template <Codec C>
TONNAGE_SHARED std::size_t unit_offset(const Quantised& weight, unsigned unit) {
  if constexpr (has_blocks<C>) {
    return unit * weight.codes.column_stride / (Block<C>::numbers / unit_size);
  } else if constexpr (has_nibbles<C>) {
    // A row of table4 may end within a word, so its cells are bytes.
    return unit * (C == Codec::table4 ? 4 : weight.codes.column_stride);
  } else {
    return std::size_t{unit} * unit_size;
  }
}

/// The bytes or the nibbles of a unit. Signed bytes come plus 128.
template <Codec C>
TONNAGE_SHARED auto codes_of(const Quantised& weight, unsigned row, unsigned unit) {
  const Byte* const at =
      bytes_at(weight.codes.start + row * weight.codes.row_stride + unit_offset<C>(weight, unit));
  if constexpr (has_nibbles<C>) {
    return load32(at);
  } else {
    return load64(at) ^ in_each_byte(C == Codec::int8 ? 128 : 0);
  }
}

/// The number of neighbouring columns that share a scale.
TONNAGE_SHARED unsigned group_columns(const Quantised& weight) {
  return weight.has_tiled_scales ? weight.scales.cell_columns / scale_tile_groups
                                 : weight.scales.cell_columns;
}

/// Which of its row's scales and zeros a column has, if the groups aren't reordered.
TONNAGE_SHARED unsigned group_in_order(const Quantised& weight, unsigned column) {
  return quotient(weight.scales.first_column + column, group_columns(weight));
}

/// A row's first scale. A tile is 32 lines, and each line holds four rows that are 32 apart.
TONNAGE_SHARED const Byte* scales_of_row(const Quantised& weight, unsigned row) {
  const unsigned in_tile = (weight.scales.first_row + row) % scale_tile_rows;
  return row_of(weight.scales, row) +
         (weight.has_tiled_scales ? (in_tile % 32 * 4 + in_tile / 32) * scale_tile_groups : 0);
}

/// The bytes from a row's first scale to a group's.
TONNAGE_SHARED std::size_t scale_offset(const Quantised& weight, unsigned group) {
  return weight.has_tiled_scales
             ? group / scale_tile_groups * weight.scales.column_stride + group % scale_tile_groups
             : group * weight.scales.column_stride;
}

/// Which of its row's scales and zeros a column has.
TONNAGE_SHARED unsigned group_of(const Quantised& weight, unsigned column) {
  if (weight.groups.cell_bytes == 0) {
    return group_in_order(weight, column);
  }
  // They were checked, but the file may have been rewritten since.
  const unsigned group = load32(row_of(weight.groups, 0) + column * weight.groups.column_stride);
  return group < weight.scales.group_count ? group : 0;
}

/// For a weight whose scales are E4M3 or E8M0.
TONNAGE_SHARED float byte_scale(const Quantised& weight, Byte bits) {
  constexpr std::uint32_t nan = 0x7FC00000;
  if (weight.scale_type == ScaleType::e8m0) {
    return as_float(bits == 0 ? 0x00400000 : bits == 255 ? nan : std::uint32_t{bits} << 23);
  }
  const float magnitude = (bits & 0x7F) == 0x7F ? as_float(nan) : magnitude_of<3, 7>(bits & 0x7FU);
  return bits < 128 ? magnitude : -magnitude;
}

TONNAGE_SHARED float with_second_scale(const Quantised& weight, float first) {
  if (weight.second_scales.cell_bytes == 0) {
    return first;
  }
  const float of_tensor = as_float(load32(bytes_at(weight.second_scales.start)));
  return weight.divides ? first / of_tensor : times(first, of_tensor);
}

/// What every number is multiplied by in the end.
TONNAGE_SHARED float last_factor(const Quantised& weight) {
  return weight.codec < Codec::e4m3 ? with_second_scale(weight, 1) : weight.last_factor;
}

/// The eight zero points that a word stands for.
TONNAGE_SHARED std::uint32_t zeros_at(const Quantised& weight, const Byte* at) {
  constexpr std::uint32_t ones = 0x11111111;
  const std::uint32_t word = load32(at);
  // With its highest bit set aside, a nibble can't carry into the next.
  const std::uint32_t aside =
      weight.stored_zeros == StoredZeros::each_less_one ? word & 8 * ones : 0;
  return weight.stored_zeros == StoredZeros::unchanged ? word : ((word ^ aside) + ones) ^ aside;
}

/// The scales and the zero points of one row.
struct RowFactors {
  TONNAGE_SHARED RowFactors(const Quantised& of, unsigned row)
      : weight(of),
        scales(scales_of_row(of, row)),
        zeros(of.zeros.cell_bytes != 0 ? row_of(of.zeros, row) : nullptr),
        zero_shift((of.zeros.first_row + row) % unit_size * 4) {}

  TONNAGE_SHARED float scale(unsigned group) const {
    const Byte* const at = scales + scale_offset(weight, group);
    const Plane& second = weight.second_scales;
    if (weight.scale_type == ScaleType::nested) {  // The weight is one row.
      const unsigned cell = cell_of(second, group * weight.scales.cell_columns);
      return times(as_float(load32(row_of(weight.scale_table, 0) + 4 * at[0])),
                   as_float(load32(row_of(second, 0) + cell * second.column_stride))) +
             weight.nested_offset;
    }
    return with_second_scale(weight, stored_scale(at));
  }

  template <Codec C>
  TONNAGE_SHARED float zero(unsigned group) const {
    if (zeros == nullptr) {
      return weight.zero;
    }
    const Byte* const at =
        zeros + (C == Codec::awq ? group / unit_size : group) * weight.zeros.column_stride;
    if constexpr (has_nibbles<C>) {
      const unsigned shift = C == Codec::awq ? shift_of<C>(group % unit_size) : zero_shift;
      return static_cast<float>(zeros_at(weight, at) >> shift & 15);
    } else if constexpr (C == Codec::uint8) {
      return at[zero_shift / 4 % 4];
    } else {
      return weight.zero + static_cast<float>(static_cast<std::int8_t>(at[0]));
    }
  }

  TONNAGE_SHARED float stored_scale(const Byte* at) const {
    switch (weight.scale_type) {
      case ScaleType::float16:
        return half_at(at);
      case ScaleType::bfloat16:
        return as_float(load16(at) << 16);
      case ScaleType::e4m3:
      case ScaleType::e8m0:
        return byte_scale(weight, at[0]);
      default:
        return as_float(load32(at));
    }
  }

  const Quantised& weight;
  const Byte* scales;
  const Byte* zeros;
  unsigned zero_shift;
};

/// `Kernel<C>::value` for every codec, in their order.
template <template <Codec> class Kernel>
constexpr auto codec_table() {
  return []<std::size_t... C>(std::index_sequence<C...>) {
    return std::to_array({Kernel<static_cast<Codec>(C)>::value...});
  }
  (std::make_index_sequence<codec_count>());
}

}  // namespace tonnage::detail::codecs
