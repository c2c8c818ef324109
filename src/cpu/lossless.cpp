#include "cpu/lossless.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <span>
#include <tonnage/interop/sizes.hpp>

#include "os/workers.hpp"

namespace tonnage::detail::lossless {
namespace {

using BlockNumbers = std::array<std::uint16_t, block_size>;

template <class Work>
void for_each_block(std::size_t count, const Work& work) {
  constexpr std::size_t task_blocks = 64;
  os::parallel_for(divide_up(count, task_blocks), os::thread_count(), [&](std::size_t task) {
    for (std::size_t at = task * task_blocks; at < std::min(count, (task + 1) * task_blocks);
         ++at) {
      work(at);
    }
  });
}

BlockNumbers numbers_of(const Source& source, std::size_t block) {
  const std::size_t first = block * block_size;
  BlockNumbers numbers{};
  std::copy_n(source.numbers + first, std::min(numbers.size(), source.size - first),
              numbers.begin());
  return numbers;
}

Header measure_block(const BlockNumbers& numbers) {
  // Neighbours count apart, because each increment of a counter waits for the one before.
  std::array<std::array<std::uint16_t, 4>, exponent_count> counts{};
  for (unsigned at = 0; at < block_size; ++at) {
    ++counts[numbers[at] >> 7 & 0xFF][at % 4];
  }
  std::array<Word, exponent_count> ranks{};
  for (Word exponent = 0; exponent < exponent_count; ++exponent) {
    const auto& [a, b, c, d] = counts[exponent];
    ranks[exponent] = rank_of(exponent, Word{a} + b + c + d);
  }
  std::array<Word, std::size_t{tier_count} * tier_exponents> greatest{};
  std::ranges::partial_sort_copy(ranks, greatest, std::greater());
  std::size_t next = 0;
  return header_of([&] { return greatest[next++]; });
}

void encode_block(const BlockNumbers& numbers, const Header& header, Byte* fixed, Byte* escapes) {
  std::array<Exponents, 2> buffers{};
  for (unsigned group = 0; group < block_groups; ++group) {
    const unsigned lane = group / lane_groups;
    Vector mantissas{};
    for (unsigned half = 0; half < 2; ++half) {
      Vector unit{};
      std::memcpy(&unit, &numbers[first_number(lane, group % lane_groups, half)], sizeof(unit));
      split(unit, half, buffers[0].groups[group], mantissas);
    }
    std::memcpy(fixed + mantissas_start(lane, group % lane_groups), &mantissas, sizeof(mantissas));
  }
  Byte* out = fixed + block_size;
  for (unsigned tier = 0; tier < tier_count; ++tier) {
    const Word groups = tier == 0 ? block_groups : header.words_after(tier - 1);
    Exponents& next = buffers[(tier + 1) % 2];
    unsigned index = 0;
    for (const Vector& exponents : std::span(buffers[tier % 2].groups).first(groups)) {
      const Word codes = codes_of(exponents, header.tiers[tier]);
      pass_on(exponents, codes, next, index);
      std::memcpy(out, &codes, sizeof(codes));
      out += sizeof(codes);
    }
    std::memset(next.bytes() + index, padding_after(header, tier), group_size);
    out = tier == 0 ? escapes : out;
  }
  std::memcpy(out, buffers[tier_count % 2].bytes(),
              header.words_after(tier_count - 1) * sizeof(Word));
}

BlockNumbers decode_block(const Expansion& expansion, std::size_t block) {
  const Byte* const fixed = expansion.encoded + block * fixed_bytes;
  Header header{};
  std::memcpy(&header, expansion.encoded + headers_start(expansion.size) + block * sizeof(header),
              sizeof(header));
  // The tiers are undone from the last, so the block's escapes are read from their end.
  const Byte* in = expansion.encoded + escapes_start(expansion.size) +
                   (std::size_t{header.offset} + header.escape_words()) * sizeof(Word);
  const std::size_t stored_bytes = header.words_after(tier_count - 1) * sizeof(Word);
  in -= stored_bytes;
  std::array<Exponents, 2> buffers{};
  std::memcpy(buffers[tier_count % 2].bytes(), in, stored_bytes);
  for (unsigned tier = tier_count; tier-- > 0;) {
    const Word groups = tier == 0 ? block_groups : header.words_after(tier - 1);
    in = tier == 0 ? fixed + block_size : in - groups * sizeof(Word);
    unsigned index = 0;
    for (unsigned group = 0; group < groups; ++group) {
      buffers[tier % 2].groups[group] =
          exponents_of(codecs::load32(in + group * sizeof(Word)), header.tiers[tier],
                       buffers[(tier + 1) % 2], index);
    }
  }
  BlockNumbers numbers{};
  for (unsigned group = 0; group < block_groups; ++group) {
    const unsigned lane = group / lane_groups;
    Vector mantissas{};
    std::memcpy(&mantissas, fixed + mantissas_start(lane, group % lane_groups), sizeof(mantissas));
    for (unsigned half = 0; half < 2; ++half) {
      const Vector unit = join(buffers[0].groups[group], mantissas, half);
      std::memcpy(&numbers[first_number(lane, group % lane_groups, half)], &unit, sizeof(unit));
    }
  }
  return numbers;
}

}  // namespace
}  // namespace tonnage::detail::lossless

namespace tonnage::cpu {

namespace lossless = detail::lossless;

std::uint64_t measure_lossless(const lossless::Source& source) {
  const std::span headers(source.headers, lossless::blocks_for(source.size));
  lossless::for_each_block(headers.size(), [&](std::size_t block) {
    headers[block] = lossless::measure_block(lossless::numbers_of(source, block));
  });
  std::uint64_t words = 0;
  for (lossless::Header& header : headers) {
    header.offset = static_cast<lossless::Word>(words);
    words += header.escape_words();
  }
  return words;
}

void encode_lossless(const lossless::Source& source, std::uint8_t* dst) {
  lossless::for_each_block(lossless::blocks_for(source.size), [&](std::size_t block) {
    const lossless::Header& header = source.headers[block];
    std::memcpy(dst + lossless::headers_start(source.size) + block * sizeof(header), &header,
                sizeof(header));
    lossless::encode_block(lossless::numbers_of(source, block), header,
                           dst + block * lossless::fixed_bytes,
                           dst + lossless::encoded_bytes(source.size, header.offset));
  });
}

void decode_lossless(const lossless::Expansion& expansion) {
  const std::size_t pieces = lossless::pieces_in_row(expansion);
  lossless::for_each_block(expansion.row_count * pieces, [&](std::size_t at) {
    const lossless::Piece piece = lossless::piece_of(expansion, at / pieces, at % pieces);
    if (piece.begin != piece.end) {
      const lossless::BlockNumbers numbers = lossless::decode_block(expansion, piece.block);
      std::copy_n(&numbers[piece.begin], piece.end - piece.begin, expansion.dst + piece.place);
    }
  });
}

}  // namespace tonnage::cpu
