// The lossless encoding of bfloat16, for the host and for a GPU.
//
// A weight's signs and mantissas are close to random, but its exponents crowd into a few values.
// So each number keeps one byte of sign and mantissa, and its exponent goes through up to three
// **tiers** of 2-bit codes. A tier's codes 0 to 2 stand for three exponents, and 3 is an **escape**
// to the next tier. What escapes the last tier is stored as a byte. Each **block** of 2,048 numbers
// gives the tiers its own nine commonest exponents, and is decoded without any other block. Weights
// take about 10.8 bits for each number. No step treats a number as a float, so all bits survive.
//
// An encoded tensor has three sections. Zeros fill up the numbers of its last block.
//
//   1. For each block, 2,048 bytes of sign and mantissa, and the first tier's 512 bytes of codes.
//   2. For each block, a `Header`.
//   3. For each block, its escapes: the second tier's codes, the third's, and the stored exponents.
//
// Codes come in **groups** of 16, which fill a word. The order of a block's groups suits a warp:
// each of its 32 lanes has four groups in a row, and yet the lanes' loads and stores are
// neighbours.
#pragma once

#include <cstddef>
#include <cstdint>

#include "encodings/bits.hpp"

namespace tonnage::detail::lossless {

using codecs::Byte;
using codecs::unit_size;
using Word = std::uint32_t;

inline constexpr unsigned block_size = 2048;
inline constexpr unsigned group_size = 16;
inline constexpr unsigned block_groups = block_size / group_size;
inline constexpr unsigned lanes = 32;
inline constexpr unsigned lane_groups = block_groups / lanes;
inline constexpr unsigned tier_count = 3;
inline constexpr unsigned tier_exponents = 3;
inline constexpr unsigned exponent_count = 256;
/// The size of a block in the first section.
inline constexpr std::size_t fixed_bytes = block_size + block_groups * sizeof(Word);
/// The alignment that a GPU needs of an encoded tensor, and of the numbers that it encodes.
inline constexpr std::size_t alignment = 16;
/// A header counts the words before its block's escapes in 32 bits.
inline constexpr std::uint64_t max_escape_words = 0xFFFFFFFF;

// Kernels can't call std::array's members.
// NOLINTBEGIN(*-avoid-c-arrays)

/// Sixteen bytes: a unit of eight numbers, or one byte for each number of a group.
struct alignas(alignment) Vector {
  Word words[4];
};

/// The exponents that reach a tier, with room to pad the last group, or to read beyond it.
struct Exponents {
  Vector groups[block_groups + 1];

  TONNAGE_SHARED Byte* bytes() { return reinterpret_cast<Byte*>(groups); }
  TONNAGE_SHARED const Byte* bytes() const { return reinterpret_cast<const Byte*>(groups); }
};

struct alignas(alignment) Header {
  /// The low three bytes are a tier's exponents. The high one is the length of what escapes it, in
  /// groups, or for the last tier in pairs of words. That fits, since a block's nine commonest
  /// exponents cover at least 72 numbers.
  Word tiers[tier_count];
  /// The words in the third section before this block's.
  Word offset;

  /// The words that hold what escapes a tier.
  TONNAGE_SHARED Word words_after(unsigned tier) const {
    return (tiers[tier] >> 24) * (tier + 1 < tier_count ? 1 : 2);
  }
  TONNAGE_SHARED Word escape_words() const {
    return words_after(0) + words_after(1) + words_after(2);
  }
};

// NOLINTEND(*-avoid-c-arrays)

TONNAGE_SHARED std::size_t blocks_for(std::size_t size) {
  return (size + block_size - 1) / block_size;
}

/// Where the second and third sections of a tensor of `size` numbers start.
TONNAGE_SHARED std::size_t headers_start(std::size_t size) {
  return blocks_for(size) * fixed_bytes;
}
TONNAGE_SHARED std::size_t escapes_start(std::size_t size) {
  return blocks_for(size) * (fixed_bytes + sizeof(Header));
}

TONNAGE_SHARED std::size_t encoded_bytes(std::size_t size, std::uint64_t escape_words) {
  return escapes_start(size) + escape_words * sizeof(Word);
}

/// The index in its block of the first number in one half of a group.
TONNAGE_SHARED unsigned first_number(unsigned lane, unsigned lane_group, unsigned half) {
  return ((2 * lane_group + half) * lanes + lane) * unit_size;
}

/// The offset in its block of a group's signs and mantissas.
TONNAGE_SHARED unsigned mantissas_start(unsigned lane, unsigned lane_group) {
  return (lane_group * lanes + lane) * group_size;
}

/// Numbers to encode. They are measured first, which gives the headers and the encoded size.
struct Source {
  const std::uint16_t* numbers;
  std::size_t size;
  /// Room for one header for each block.
  Header* headers;
};

/// Rows of an encoded tensor to decode, which go to `dst` one after another.
struct Expansion {
  const Byte* encoded;
  /// The numbers in the tensor, and in a row.
  std::size_t size;
  std::size_t row_size;
  /// The rows' indices, which are in range. Null stands for the first row alone.
  const std::int64_t* rows;
  std::size_t row_count;
  std::uint16_t* dst;
};

/// The part of a row that lies in one block.
struct Piece {
  std::size_t block;
  /// The numbers of the block that belong to the row. There may be none.
  unsigned begin;
  unsigned end;
  /// The index in `dst` of the number at `begin`.
  std::size_t place;
};

/// The most blocks that a row can touch.
TONNAGE_SHARED std::size_t pieces_in_row(const Expansion& expansion) {
  const bool starts_with_block = expansion.rows == nullptr || expansion.row_size % block_size == 0;
  return blocks_for(expansion.row_size + (starts_with_block ? 0 : block_size - 1));
}

/// `row` counts the rows of `dst`, and `index` is below `pieces_in_row`.
TONNAGE_SHARED Piece piece_of(const Expansion& expansion, std::size_t row, std::size_t index) {
  const std::size_t first = expansion.rows != nullptr
                                ? static_cast<std::size_t>(expansion.rows[row]) * expansion.row_size
                                : 0;
  const std::size_t end = first + expansion.row_size;
  const std::size_t block = first / block_size + index;
  const std::size_t start = block * block_size;
  if (start >= end) {
    return {};
  }
  const unsigned begin = index == 0 ? static_cast<unsigned>(first % block_size) : 0;
  return {block, begin, end - start < block_size ? static_cast<unsigned>(end - start) : block_size,
          row * expansion.row_size + (start + begin - first)};
}

/// Each of the selector's low four nibbles, which are below 8, picks a byte of `low` and `high`.
TONNAGE_SHARED Word pick_bytes(Word low, Word high, Word selector) {
#ifdef __CUDA_ARCH__
  Word picked = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
  return picked;
#else
  const std::uint64_t both = low | std::uint64_t{high} << 32;
  return static_cast<Word>(
      (both >> (selector << 3 & 56) & 0xFF) | (both >> (selector >> 1 & 56) & 0xFF) << 8 |
      (both >> (selector >> 5 & 56) & 0xFF) << 16 | (both >> (selector >> 9 & 56) & 0xFF) << 24);
#endif
}

/// The four exponents from `index` on.
TONNAGE_SHARED Word four_at(const Exponents& exponents, unsigned index) {
#ifdef __CUDA_ARCH__
  const auto* const words = reinterpret_cast<const Word*>(exponents.bytes() + (index & ~3U));
  return __funnelshift_r(words[0], words[1], 8 * index);
#else
  return codecs::load32(exponents.bytes() + index);
#endif
}

// Two numbers that are rotated left by a bit, as one word, have their exponents in bytes 1 and 3.
// Bytes 0 and 2 then hold their mantissas, each with the other number's sign.

/// Takes a unit apart, into one half of its group's exponents and mantissas.
TONNAGE_SHARED void split(const Vector& unit, unsigned half, Vector& exponents, Vector& mantissas) {
  for (std::size_t at = 0; at < 2; ++at) {
    const Word low = unit.words[2 * at] << 1 | unit.words[2 * at] >> 31;
    const Word high = unit.words[2 * at + 1] << 1 | unit.words[2 * at + 1] >> 31;
    exponents.words[2 * std::size_t{half} + at] = pick_bytes(low, high, 0x7531);
    mantissas.words[2 * std::size_t{half} + at] = pick_bytes(low, high, 0x6420);
  }
}

/// The reverse of `split`.
TONNAGE_SHARED Vector join(const Vector& exponents, const Vector& mantissas, unsigned half) {
  Vector unit{};
  for (unsigned at = 0; at < 4; ++at) {
    const unsigned word = 2 * half + at / 2;
    const Word pair =
        pick_bytes(mantissas.words[word], exponents.words[word], at % 2 == 0 ? 0x5140 : 0x7362);
    unit.words[at] = pair >> 1 | pair << 31;
  }
  return unit;
}

/// The tiers take the exponents with the greatest ranks. No two exponents have the same.
TONNAGE_SHARED Word rank_of(Word exponent, Word count) { return count << 8 | exponent; }

/// A block's header, without its offset. Each call of `next_rank` gives the next greatest rank.
template <class NextRank>
TONNAGE_SHARED Header header_of(NextRank next_rank) {
  Header header{};
  Word escapes = block_size;
  for (unsigned tier = 0; tier < tier_count; ++tier) {
    for (unsigned code = 0; code < tier_exponents; ++code) {
      const Word rank = next_rank();
      header.tiers[tier] |= (rank & 0xFF) << 8 * code;
      escapes -= rank >> 8;
    }
    const Word step = tier + 1 < tier_count ? group_size : 2 * sizeof(Word);
    header.tiers[tier] |= (escapes + step - 1) / step << 24;
  }
  return header;
}

/// The byte that fills up the escapes from `tier`: the next tier's code 0, or zero after the last.
TONNAGE_SHARED Byte padding_after(const Header& header, unsigned tier) {
  return tier + 1 < tier_count ? static_cast<Byte>(header.tiers[tier + 1]) : Byte{0};
}

// A group's first eight codes are the low halves of its word's nibbles, and the others the high.

TONNAGE_SHARED Word codes_of(const Vector& exponents, Word tier) {
  Word codes = 0;
  for (unsigned at = 0; at < group_size; ++at) {
    const Word exponent = exponents.words[at / 4] >> at % 4 * 8 & 0xFF;
    const Word code = 3 - 3 * static_cast<Word>(exponent == (tier & 0xFF)) -
                      2 * static_cast<Word>(exponent == (tier >> 8 & 0xFF)) -
                      static_cast<Word>(exponent == (tier >> 16 & 0xFF));
    codes |= code << (at % 8 * 4 + at / 8 * 2);
  }
  return codes;
}

/// The low bit of each code that is an escape.
TONNAGE_SHARED Word escapes_in(Word codes) { return codes & codes >> 1 & 0x55555555; }

/// Copies the exponents that escape from a group to `next`, from `index` on, which it advances.
TONNAGE_SHARED void pass_on(const Vector& exponents, Word codes, Exponents& next, unsigned& index) {
  const Word escapes = escapes_in(codes);
  for (unsigned at = 0; at < group_size; ++at) {
    const Word is_escape = escapes >> (at % 8 * 4 + at / 8 * 2) & 1;
#ifdef __CUDA_ARCH__
    if (is_escape == 0) {  // The byte is another lane's. The host writes it, and saves a branch.
      continue;
    }
#endif
    next.bytes()[index] = static_cast<Byte>(exponents.words[at / 4] >> at % 4 * 8);
    index += is_escape;
  }
}

/// A group's exponents. Its escapes take theirs from `next`, from `index` on, which it advances.
TONNAGE_SHARED Vector exponents_of(Word codes, Word tier, const Exponents& next, unsigned& index) {
  Vector exponents{};
  for (unsigned at = 0; at < 4; ++at) {
    // Four codes at a time, one in each low nibble. A product sums the escapes up to each nibble,
    // which turns the code 3 of the first, second and later escapes into 4, 5 and so on.
    const unsigned shift = at % 2 * 16 + at / 2 * 2;
    const Word escapes = escapes_in(codes) >> shift & 0x1111;
    const Word selector = (codes >> shift & 0x3333) + (escapes * 0x1111 & escapes * 7);
    exponents.words[at] = pick_bytes(tier, four_at(next, index), selector);
    index += escapes * 0x11110000 >> 28;
  }
  return exponents;
}

}  // namespace tonnage::detail::lossless
