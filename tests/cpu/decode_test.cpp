#include "cpu/decode.hpp"

#include <hwy/targets.h>

#include <cmath>
#include <tonnage/interop/sizes.hpp>

#include "encodings/codecs.hpp"
#include "support/storages.hpp"

namespace tonnage::test {
namespace {

using detail::Codec;
using detail::Plane;

/// Its planes all lie in `bytes`, which stand for any codes and scales.
detail::Quantised any_weight(Codec codec, const Bytes& bytes, bool is_reordered) {
  const auto plane = [&](std::uint32_t cell_bytes, std::uint32_t rows, std::uint32_t columns) {
    return Plane{.start = detail::address(bytes.data()),
                 .row_stride = 4096,
                 .column_stride = cell_bytes,
                 .cell_bytes = cell_bytes,
                 .cell_rows = rows,
                 .cell_columns = columns};
  };
  for (const Encoding& encoding : Encoding::all()) {
    if (encoding.codec == codec) {
      return detail::weight_of_blocks(encoding, {5, 512}, {.start = detail::address(bytes.data())});
    }
  }
  const bool has_nibbles = codec >= Codec::e2m1;
  const bool is_awq = codec == Codec::awq;
  detail::Quantised weight{
      .rows = 5, .columns = 512, .codec = codec, .scale_type = detail::ScaleType::float16};
  const bool is_gptq = codec == Codec::uint4 || codec == Codec::gptq8;
  const std::uint32_t per_word = has_nibbles ? 8 : 4;
  weight.codes = has_nibbles || is_gptq ? plane(4, 1, per_word) : plane(1, 1, 1);
  weight.scales = is_awq ? plane(2, 2, 1) : plane(2, 1, 24);
  weight.table = plane(64, Plane::all, Plane::all);
  weight.zeros = is_awq ? plane(4, 2, 8) : is_gptq ? plane(4, per_word, 24) : Plane();
  if (is_reordered && is_gptq) {
    static const std::vector<std::int32_t> groups = [] {
      std::vector<std::int32_t> all(512);
      std::generate(all.begin(), all.end(), [next = 0]() mutable { return next++ * 5 % 7; });
      return all;
    }();
    weight.groups = plane(4, Plane::all, 1);
    weight.groups.start = detail::address(groups.data());
    weight.scales.cell_columns = Plane::all;
    weight.scales.group_count = 7;
  }
  return weight;
}

std::vector<float> decoded_by(std::int64_t target, const detail::Quantised& weight) {
  hwy::SetSupportedTargetsForTest(target);
  std::vector<float> numbers(weight.rows * weight.columns);
  std::vector<detail::Move> moves;
  pair_up(detail::Elements(Span(numbers.data(), numbers.size())),
          {side_of(weight, DType::float32, Device::cpu()), Encoding::of(DType::float32),
           Layout::row_major({weight.rows, weight.columns}), false},
          {}, moves);
  cpu::decode(detail::Decoding(moves.at(0)));
  hwy::SetSupportedTargetsForTest(0);
  return numbers;
}

// tests/python holds the best target to the formats' own decoders.
TEST(HostDecode, EveryTargetGivesTheBitsOfTheBest) {
  const Bytes bytes = random_bytes(5 * 4096);
  const auto same = [](float a, float b) {
    return std::bit_cast<int>(a) == std::bit_cast<int>(b) || (std::isnan(a) && std::isnan(b));
  };
  for (std::size_t codec = 0; codec < detail::codec_count; ++codec) {
    for (const bool is_reordered : {false, true}) {
      const detail::Quantised weight = any_weight(static_cast<Codec>(codec), bytes, is_reordered);
      const std::vector<float> best = decoded_by(0, weight);
      for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
        EXPECT_TRUE(std::ranges::equal(decoded_by(target, weight), best, same))
            << codec << " " << hwy::TargetName(target);
      }
    }
  }
}

}  // namespace
}  // namespace tonnage::test
