#include "cpu/quantise.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "cpu/permute.hpp"

namespace tonnage::cpu {

bool quantise(std::span<float> numbers, const detail::Quantised& weight) {
  constexpr float largest_code = 448;
  const std::size_t cell_rows = weight.scales.cell_rows;
  const std::size_t across = weight.scales.columns_for(weight.columns);
  const std::size_t cell_columns = weight.columns / across;
  std::vector<float> scales(weight.rows / cell_rows * across);
  const auto for_each_run = [&](const auto& visit) {
    for (std::size_t at = 0; at < weight.rows * across; ++at) {
      visit(numbers.subspan(at * cell_columns, cell_columns),
            scales[at / across / cell_rows * across + at % across]);
    }
  };

  const DefaultFloatMode mode;
  for_each_run([](std::span<const float> cell_row, float& peak) {
    auto bits = std::bit_cast<std::int32_t>(peak);  // Magnitudes sort as their bits do, NaN last.
    for (const float number : cell_row) {
      bits = std::max(bits, std::bit_cast<std::int32_t>(number) & INT32_MAX);
    }
    peak = std::bit_cast<float>(bits);
  });
  const DType dtype = weight.scale_type == detail::ScaleType::float16    ? DType::float16
                      : weight.scale_type == detail::ScaleType::bfloat16 ? DType::bfloat16
                                                                         : DType::float32;
  // A scale that is subnormal would be too coarse.
  const float least = dtype == DType::float16 ? 0x1p-14F : std::numeric_limits<float>::min();
  for (float& scale : scales) {
    scale = std::max(scale / largest_code, least);
  }
  const Span exact(scales.data(), scales.size());
  const Span rounded(detail::pointer_to(weight.scales.start), scales.size(), dtype);
  run(detail::flat_move(rounded, exact));
  run(detail::flat_move(exact, rounded));
  if (!std::ranges::all_of(scales, [](float scale) { return std::isfinite(scale); })) {
    return false;
  }
  for_each_run([](std::span<float> cell_row, float scale) {
    for (float& number : cell_row) {
      number /= scale;
    }
  });
  const Span codes(detail::pointer_to(weight.codes.start), numbers.size(), DType::float8_e4m3fn);
  run(detail::flat_move(codes, Span(numbers.data(), numbers.size())));
  return true;
}

}  // namespace tonnage::cpu
