// What a kernel needs to decode a weight with any `Codec`: where a unit's codes lie, and what its
// scale and zero point are. The host's kernels and the GPU's share this code, and differ only in
// how they turn eight codes into floats.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <utility>

#include "encodings/quantised.hpp"
#include "encodings/table.hpp"

namespace tonnage::detail::codecs {

/// A kernel may read this far past a plane that isn't of GGUF's blocks, to fill a last unit.
inline constexpr std::size_t overread_bytes = 32;

// NOLINTBEGIN(*-c-style-cast): it takes the template's argument for a cast.
template <Codec C>
inline constexpr bool has_blocks = C >= Codec::first_block;
template <Codec C>
inline constexpr bool has_nibbles = C >= Codec::e2m1 && !has_blocks<C>;

/// For the codecs that have planes of scales.
template <Codec C>
inline constexpr Code code_of = C == Codec::e4m3                         ? Code::e4m3
                                : C == Codec::e5m2                       ? Code::e5m2
                                : C == Codec::e2m1 || C == Codec::table4 ? Code::table
                                                                         : Code::integer;
/// Whether the weight may have `groups`.
template <Codec C>
inline constexpr bool may_be_reordered = C == Codec::uint4 || C == Codec::gptq8;
// NOLINTEND(*-c-style-cast)

/// What one of the 16 codes of a table stands for.
template <Codec C>
TONNAGE_SHARED float table_entry(const Quantised& weight, unsigned code) {
  if constexpr (C == Codec::table4) {
    return weight.table.cell_bytes != 0 ? as_float(load32(bytes_at(weight.table.start) + 4 * code))
                                        : table_entry<Codec::e2m1>(weight, code);
  } else if constexpr (has_blocks<C>) {
    return Block<C>::entry(code);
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
  } else if constexpr (C == Codec::gptq8) {
    return 2 * unit * weight.codes.column_stride;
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
  } else if constexpr (C == Codec::gptq8) {
    // A row may end after a unit's first cell, and the next could lie far beyond the plane.
    const bool has_second = unit * unit_size + unit_size / 2 < weight.columns;
    return load32(at) | std::uint64_t{load32(at + (has_second ? weight.codes.column_stride : 0))}
                            << 32;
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
  return weight.codec >= Codec::first_block ? with_second_scale(weight, 1) : weight.last_factor;
}

/// The zero points that a word stands for: eight nibbles, or four bytes.
template <Codec C>
TONNAGE_SHARED std::uint32_t zeros_at(const Quantised& weight, const Byte* at) {
  constexpr std::uint32_t ones = has_nibbles<C> ? 0x11111111 : 0x01010101;
  constexpr std::uint32_t highest = has_nibbles<C> ? 0x88888888 : 0x80808080;
  const std::uint32_t word = load32(at);
  // With its highest bit set aside, a zero point can't carry into the next.
  const std::uint32_t aside =
      weight.stored_zeros == StoredZeros::each_less_one ? word & highest : 0;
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
      return static_cast<float>(zeros_at<C>(weight, at) >> shift & 15);
    } else if constexpr (C == Codec::gptq8) {
      return static_cast<float>(zeros_at<C>(weight, at) >> (2 * zero_shift % 32) & 255);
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
