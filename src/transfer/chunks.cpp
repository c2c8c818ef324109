#include "transfer/chunks.hpp"

#include <algorithm>
#include <array>
#include <tonnage/interop/sizes.hpp>

#include "encodings/quantised.hpp"

namespace tonnage::transfer {
namespace {

using detail::Move;

/// A chunk is at most this fraction of the way to the nearer end.
constexpr std::size_t taper = 16;

}  // namespace

Chunks::Chunks(std::span<const Move> moves, const ChunkRule& rule) {
  std::size_t total = 0;
  for (const Move& move : moves) {
    total += move.size() * element_size(rule.dtype(move));
  }
  const auto tapered = [&](std::size_t distance) {
    return std::clamp(distance / taper / rule.min_bytes * rule.min_bytes, rule.min_bytes,
                      rule.max_bytes);
  };
  std::size_t done = 0;
  std::size_t capacity = 0;
  std::size_t used = 0;
  const auto make_room = [&](std::size_t bytes) {
    if (used + bytes > capacity) {
      capacity =
          std::max(tapered(std::min(done, total - done)), detail::round_up(bytes, alignment));
      used = 0;
      starts_.push_back(tiles_.size());
    }
  };
  tiles_.reserve(moves.size());
  for (std::size_t index = 0; index < moves.size(); ++index) {
    const Move& move = moves[index];
    const std::size_t element = element_size(rule.dtype(move));
    const auto add = [&](std::size_t first, std::size_t size) {
      tiles_.push_back({index, first, size, used});
      done += size * element;
      used += detail::round_up(size * element, alignment);
    };
    if (move.is_flat()) {
      for (std::size_t first = 0, size = move.size(); first < size; first += tiles_.back().size) {
        make_room(element);
        add(first, std::min(size - first, (capacity - used) / element));
      }
      continue;
    }
    const detail::Grid& grid =
        make_grid(moves, index, {tapered(total / 2) / element, rule.favoured, rule.weight});
    for (std::size_t number = 0; number < grid.count(); ++number) {
      const std::size_t size = grid.tile_size(move, number);
      make_room(size * element);
      add(number, size);
    }
  }
}

Chunks Chunks::of_files(std::span<const Move> moves, std::size_t window_bytes) {
  Chunks chunks;
  std::uint32_t file = 0;  // Of the range that the last chunk has so far, if it may grow.
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  for (std::size_t index = 0; index < moves.size(); ++index) {
    const Move& move = moves[index];
    const std::size_t element = element_size(move.dst.dtype);
    if (!move.is_flat()) {
      // Each run in a file costs a system call.
      chunks.add_tiles(moves, index,
                       {window_bytes / element, detail::Role::dst, move.src.file != 0 ? 1U : 256U});
      file = 0;
      continue;
    }
    for (std::size_t first = 0, size = 0; first < move.size(); first += size) {
      const std::uintptr_t offset = move.dst.start + first * element;
      if (file != move.dst.file || offset != end || offset % window_bytes == 0) {
        chunks.starts_.push_back(chunks.tiles_.size());
        file = move.dst.file;
        begin = offset;
      }
      size = std::min(move.size() - first, (window_bytes - offset % window_bytes) / element);
      chunks.tiles_.push_back({index, first, size, offset - begin});
      end = offset + size * element;
    }
  }
  return chunks;
}

Chunks Chunks::of_cells(std::span<Move> moves, std::size_t numbers) {
  Chunks chunks;
  for (std::size_t index = 0; index < moves.size(); ++index) {
    const detail::Quantised& weight = *moves[index].dst.quantised;
    if (detail::MoveAxes& axes = moves[index].axes; axes.size() == 1) {
      const auto columns = static_cast<std::ptrdiff_t>(weight.columns);
      const detail::MoveAxis merged = axes[0];
      axes = {{weight.rows, columns * merged.dst_stride, columns * merged.src_stride},
              {weight.columns, merged.dst_stride, merged.src_stride}};
    }
    const std::array<std::size_t, 2> cell{
        weight.scales.cell_rows, weight.columns / weight.scales.columns_for(weight.columns)};
    chunks.add_tiles(
        moves, index,
        {.elements = numbers, .favoured = detail::Role::dst, .weight = 256, .cell = cell});
  }
  return chunks;
}

void Chunks::add_tiles(std::span<const Move> moves, std::size_t move,
                       const detail::TileLimits& limits) {
  const detail::Grid& grid = make_grid(moves, move, limits);
  for (std::size_t number = 0; number < grid.count(); ++number) {
    starts_.push_back(tiles_.size());
    tiles_.push_back({move, number, grid.tile_size(moves[move], number), 0});
  }
}

const detail::Grid& Chunks::make_grid(std::span<const Move> moves, std::size_t move,
                                      const detail::TileLimits& limits) {
  grids_.resize(moves.size());
  return grids_[move] = detail::Grid(moves[move], limits);
}

Move Chunks::move_of(const Tile& tile, std::span<const Move> moves) const {
  const Move& move = moves[tile.move];
  return move.is_flat() ? part_of(move, tile.first, tile.size)
                        : grids_[tile.move].tile(move, tile.first);
}

}  // namespace tonnage::transfer
