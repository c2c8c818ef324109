#include "transfer/quantise.hpp"

#include <algorithm>
#include <tonnage/interop/sizes.hpp>
#include <vector>

#include "core/scratch.hpp"
#include "cpu/quantise.hpp"
#include "transfer/write.hpp"

namespace tonnage::transfer {
namespace {

/// With the size of a tile, this bounds a job's memory.
constexpr std::size_t max_quantisers = 8;

void quantise_tile(Move tile, const Context& context) {
  tile.normalise();
  std::vector<float, detail::Uninitialised<float>> numbers(tile.size());
  const detail::Side floats = detail::side_of(numbers.data(), DType::float32, Device::cpu());
  Batch batch;
  batch.moves = {through_buffer(tile, floats, Role::dst, detail::Repeats::each_time).into_buffer};
  batch.finish();
  fill_buffer(std::move(batch.moves), context);

  // The tile is a smaller weight, whose planes lie in buffers until they are written.
  detail::Quantised box = *tile.dst.quantised;
  const std::size_t row = (tile.dst.start - box.codes.start) / box.codes.row_stride;
  const std::size_t column = (tile.dst.start - box.codes.start) % box.codes.row_stride;
  box.columns = std::min(box.columns, tile.axes.back().length);
  box.rows = tile.size() / box.columns;
  std::vector<detail::Scratch> buffers;
  std::vector<Move> writes;
  for (detail::Plane* const plane : {&box.codes, &box.scales}) {
    const std::size_t rows = plane->rows_for(box.rows);
    const std::size_t row_bytes = plane->columns_for(box.columns) * plane->cell_bytes;
    std::byte* const buffer = buffers.emplace_back(detail::scratch(rows * row_bytes)).get();
    const std::uintptr_t offset = plane->start + row / plane->cell_rows * plane->row_stride +
                                  column / plane->cell_columns * plane->column_stride;
    writes.push_back({{.start = offset, .file = plane->file, .dtype = DType::uint8},
                      detail::side_of(buffer, DType::uint8, Device::cpu()),
                      {{rows, static_cast<std::ptrdiff_t>(plane->row_stride),
                        static_cast<std::ptrdiff_t>(row_bytes)},
                       {row_bytes, 1, 1}}});
    plane->start = detail::address(buffer);
    plane->row_stride = row_bytes;
    plane->file = 0;
  }
  if (!cpu::quantise(numbers, box)) {
    throw NotQuantisable(tile.dst.quantised);
  }
  for (Move& move : writes) {
    move.normalise();
    write_runs(move, context);
  }
}

}  // namespace

void quantise(const Stage& stage, const Context& context) {
  context.share_out(stage.chunks.size(), max_quantisers, [&](std::size_t chunk) {
    quantise_tile(stage.chunks.move_of(stage.chunks[chunk].front(), stage.moves), context);
    context.count(stage, chunk);
  });
}

}  // namespace tonnage::transfer
