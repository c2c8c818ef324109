#include "transfer/quantise.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <tonnage/interop/text.hpp>

#include "cpu/permute.hpp"
#include "memory/sleep.hpp"
#include "transfer/write.hpp"

namespace tonnage::transfer {
namespace {

constexpr std::size_t band_numbers = detail::mib;
/// With the size of a band, this bounds the memory.
constexpr std::size_t max_quantisers = 8;
constexpr float largest_code = 448;

template <class T>
using Buffer = std::vector<T, detail::Uninitialised<T>>;

/// A box of whole blocks, or of whole rows.
struct Band {
  const Quantising* weight;
  std::size_t row;
  std::size_t rows;
  std::size_t column;
  std::size_t columns;
};

void convert_run(const Span& dst, const Span& src) { cpu::run(detail::flat_move(dst, src)); }

Buffer<float> read_band(const Band& band, const Context& context) {
  Elements box = band.weight->src;
  box.side.start = box.address_of(band.row * box.layout[1].length + band.column);
  box.layout[0].length = band.rows;
  box.layout[1].length = band.columns;
  box.size = band.rows * band.columns;
  Buffer<float> numbers(box.size);
  Batch batch;
  batch.add(Elements(Span(numbers.data(), numbers.size())), box);
  batch.finish();
  fill_buffer(std::move(batch.moves), context);
  return numbers;
}

/// Writes a matrix whose rows are `pitch` elements apart in their file.
void write_rows(const detail::Side& dst, std::size_t first, std::size_t pitch, const Span& src,
                std::size_t columns, const Context& context) {
  const std::size_t element = element_size(dst.dtype);
  const std::size_t run = columns == pitch ? src.size() : columns;
  for (std::size_t row = 0; row < src.size() / run; ++row) {
    context.destinations[dst.file - 1]->write(
        dst.start + (first + row * pitch) * element,
        {static_cast<const char*>(src.data()) + row * run * element, run * element});
  }
}

void quantise_band(const Band& band, const Context& context) {
  const Quantising& weight = *band.weight;
  const std::size_t width = weight.src.layout[1].length;
  const std::size_t cell_rows = weight.block != 0 ? weight.block : 1;
  const std::size_t cell_columns = weight.block != 0 ? weight.block : width;
  const std::size_t across = band.columns / cell_columns;
  Buffer<float> numbers = read_band(band, context);
  std::vector<float> scales(band.rows / cell_rows * across);
  const auto for_each_run = [&](const auto& visit) {
    for (std::size_t run = 0; run < band.rows * across; ++run) {
      visit(std::span(numbers).subspan(run * cell_columns, cell_columns),
            scales[run / across / cell_rows * across + run % across]);
    }
  };

  const cpu::DefaultFloatMode mode;
  for_each_run([](std::span<const float> run, float& peak) {
    auto bits = std::bit_cast<std::int32_t>(peak);  // Magnitudes sort as their bits do, NaN last.
    for (const float number : run) {
      bits = std::max(bits, std::bit_cast<std::int32_t>(number) & INT32_MAX);
    }
    peak = std::bit_cast<float>(bits);
  });
  // A scale that is subnormal would be too coarse.
  const float least =
      weight.scales.dtype == DType::float16 ? 0x1p-14F : std::numeric_limits<float>::min();
  for (float& scale : scales) {
    scale = std::max(scale / largest_code, least);
  }
  Buffer<float> stored(scales.size());
  const Span rounded(stored.data(), scales.size(), weight.scales.dtype);
  convert_run(rounded, Span(scales.data(), scales.size()));
  convert_run(Span(scales.data(), scales.size()), rounded);
  if (!std::ranges::all_of(scales, [](float scale) { return std::isfinite(scale); })) {
    throw ValueError(fmt::format(
        "tensor {} has a value that is infinite, NaN or too large to quantise; exempt it with keep",
        detail::quote(weight.name)));
  }
  for_each_run([](std::span<float> run, float scale) {
    for (float& number : run) {
      number /= scale;
    }
  });
  Buffer<std::uint8_t> bytes(numbers.size());
  const Span codes(bytes.data(), bytes.size(), weight.codes.dtype);
  convert_run(codes, Span(numbers.data(), numbers.size()));

  write_rows(weight.codes, band.row * width + band.column, width, codes, band.columns, context);
  const std::size_t scales_across = width / cell_columns;
  write_rows(weight.scales, band.row / cell_rows * scales_across + band.column / cell_columns,
             scales_across, rounded, across, context);
}

}  // namespace

void quantise(std::span<const Quantising> weights, const Context& context) {
  std::vector<Band> bands;
  memory::Awake awake;
  for (const Quantising& weight : weights) {
    if (weight.src.side.file == 0) {
      awake.keep(weight.src.side.start);
    }
    if (!context.ordering.is_detached) {
      follow(weight.src.side.device, context.ordering.stream);
    }
    const std::size_t rows = weight.src.layout[0].length;
    const std::size_t columns = weight.src.layout[1].length;
    const std::size_t height =
        weight.block != 0 ? weight.block : std::max<std::size_t>(band_numbers / columns, 1);
    const std::size_t width = weight.block != 0 ? band_numbers / weight.block : columns;
    for (std::size_t row = 0; row < rows; row += height) {
      for (std::size_t column = 0; column < columns; column += width) {
        bands.push_back({&weight, row, std::min(height, rows - row), column,
                         std::min(width, columns - column)});
      }
    }
  }
  context.share_out(bands.size(), max_quantisers, [&](std::size_t number) {
    const Band& band = bands[number];
    quantise_band(band, context);
    if (context.meter != nullptr) {
      context.meter->add(band.rows * band.columns * element_size(band.weight->src.side.dtype));
    }
  });
}

}  // namespace tonnage::transfer
