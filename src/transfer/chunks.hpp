// Packs the tiles of some moves into chunks, which threads take one at a time. A chunk fills one
// buffer: a large move spans many chunks, and small ones share a chunk.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "core/tiles.hpp"

namespace tonnage::transfer {

struct Tile {
  std::size_t move;
  /// Of a flat move, the first element. Of any other, the tile's number in its grid.
  std::size_t first;
  std::size_t size;
  /// The byte at which it lies in its chunk's buffer.
  std::size_t offset;
};

struct ChunkRule {
  std::size_t min_bytes;
  std::size_t max_bytes;
  /// The dtype that a move's elements have in the buffer.
  DType (*dtype)(const detail::Move&);
  /// As in TileLimits.
  detail::Role favoured = detail::Role::src;
  std::size_t weight = 1;
};

class Chunks {
 public:
  /// Tiles start at multiples of this in the buffer.
  static constexpr std::size_t alignment = 256;

  Chunks() = default;
  /// Chunks shrink towards both ends, because nothing overlaps the work on the first and the last.
  Chunks(std::span<const detail::Move> moves, const ChunkRule& rule);
  /// For destinations in files. A chunk is one tile of a strided move, or else a contiguous range
  /// of a file that crosses no multiple of `window_bytes`.
  static Chunks of_files(std::span<const detail::Move> moves, std::size_t window_bytes);
  /// For quantised destinations. A chunk is one tile, of whole cells of the scales and of about
  /// `numbers` elements. Gives each move two axes, the weight's rows and its columns.
  static Chunks of_cells(std::span<detail::Move> moves, std::size_t numbers);

  std::size_t size() const { return starts_.size(); }
  std::span<const Tile> operator[](std::size_t chunk) const {
    const std::size_t end = chunk + 1 < size() ? starts_[chunk + 1] : tiles_.size();
    return std::span(tiles_).subspan(starts_[chunk], end - starts_[chunk]);
  }
  /// `moves` are those that the chunks were made for.
  detail::Move move_of(const Tile& tile, std::span<const detail::Move> moves) const;

 private:
  /// Makes each of the move's tiles a chunk.
  void add_tiles(std::span<const detail::Move> moves, std::size_t move,
                 const detail::TileLimits& limits);
  const detail::Grid& make_grid(std::span<const detail::Move> moves, std::size_t move,
                                const detail::TileLimits& limits);

  std::vector<Tile> tiles_;
  std::vector<std::size_t> starts_;
  std::vector<detail::Grid> grids_;  // By move. Empty if all are flat.
};

}  // namespace tonnage::transfer
