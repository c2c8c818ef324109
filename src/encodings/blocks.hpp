// The codecs of the encodings whose blocks hold their own scales, which are GGUF's.
//
// A codec is a struct that a row of table.hpp names. It derives from `BlockOf`, and has two
// functions of a block's bytes: `factors(block, group)` and `codes(block, unit)`, whose indices
// count within the block. A number is `(code - zero) * scale + offset`. The host's kernels and the
// GPU's are both generated from these structs.
#pragma once

#include <cstdint>

#include "encodings/bits.hpp"

namespace tonnage::detail::codecs {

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

  /// What an index from 0 to 15 stands for, if `code` is `Code::table`. The default is twice the
  /// value of E2M1.
  TONNAGE_SHARED static float entry(unsigned index) {
    const float magnitude = magnitude_of<1, 0>(index % 8);
    return index > 8 ? -magnitude : magnitude;
  }
};

template <unsigned Numbers, unsigned Group>
struct TableBlockOf : BlockOf<Numbers, Group, 0> {
  static constexpr Code code = Code::table;
};

struct Q4Type0 : BlockOf<32, 32, 8> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned /*group*/) {
    return {half_at(at)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return nibbles_of_32(at + 2, unit);
  }
};

struct Q4Type1 : BlockOf<32, 32, 0, true> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned /*group*/) {
    return {half_at(at), half_at(at + 2)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return nibbles_of_32(at + 4, unit);
  }
};

struct Q5Type0 : BlockOf<32, 32, 16> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned /*group*/) {
    return {half_at(at)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return nibbles_of_32(at + 6, unit) | spread(at[2 + unit]) << 4;
  }
};

struct Q5Type1 : Q4Type1 {
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return Q5Type0::codes(at + 2, unit);
  }
};

struct Q8Type0 : BlockOf<32, 32, 128> {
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

struct Q2K : BlockOf<256, 16, 0, true> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned group) {
    return {scaled(half_at(at + 80), at[group] & 15), -scaled(half_at(at + 82), at[group] >> 4)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return pairs_of_256(at + 16, unit);
  }
};

struct Q3K : BlockOf<256, 16, 4> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned group) {
    const int low = at[96 + group % 8] >> (group / 8 * 4) & 15;
    const int high = at[104 + group % 4] >> (group / 4 * 2) & 3;
    return {scaled(half_at(at + 108), (low | high << 4) - 32)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return pairs_of_256(at + 32, unit) | bits_of_256(at, unit) << 2;
  }
};

struct Q4K : BlockOf<256, 32, 0, true> {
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

struct Q5K : Q4K {
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return Q4K::codes(at + 32, unit) | bits_of_256(at + 16, unit) << 4;
  }
};

struct Q6K : BlockOf<256, 16, 32> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned group) {
    return {scaled(half_at(at + 208), static_cast<std::int8_t>(at[192 + group]))};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return fields(at + unit / 16 * 64 + unit % 8 * 8, unit / 8 % 2 * 4, 15) |
           pairs_of_256(at + 128, unit) << 4;
  }
};

struct Iq4Nl : TableBlockOf<32, 32> {
  TONNAGE_SHARED static float entry(unsigned index) {
    // From -127 to 113, a byte each.
    const std::uint64_t bytes = index < 8 ? 0xF6EADDCFBFAD9881 : 0x7159453526190D01;
    return static_cast<std::int8_t>(bytes >> (index % 8 * 8));
  }
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned /*group*/) {
    return {half_at(at)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return nibbles_of_32(at + 2, unit);
  }
};

struct Iq4Xs : TableBlockOf<256, 32> {
  TONNAGE_SHARED static float entry(unsigned index) { return Iq4Nl::entry(index); }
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

struct Mxfp4 : TableBlockOf<32, 32> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned /*group*/) {
    return {as_float(at[0] < 2 ? 0x00200000U << at[0] : (at[0] - 1U) << 23)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return nibbles_of_32(at + 1, unit);
  }
};

struct Nvfp4 : TableBlockOf<64, 16> {
  TONNAGE_SHARED static Factors factors(const Byte* at, unsigned group) {
    return {at[group] == 0x7F ? 0 : magnitude_of<3, 8>(at[group] & 0x7FU)};
  }
  TONNAGE_SHARED static std::uint64_t codes(const Byte* at, unsigned unit) {
    return fields(at + 4 + unit / 2 * 8, unit % 2 * 4, 15);
  }
};

}  // namespace tonnage::detail::codecs
