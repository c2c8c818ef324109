// Cuts a move into tiles, and a tile into the two moves that take it through a buffer.
//
// A tile is a box of a move, small enough for a staging buffer, a cache or a GPU's shared memory.
// Its shape keeps the runs of neighbouring elements long on both sides: whole rows where the two
// sides have the same order of axes, and something nearer a square where they don't.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/move.hpp"

namespace tonnage::detail {

/// One of a move's two sides.
enum class Role { dst, src };

struct TileLimits {
  std::size_t elements;
  /// This side's runs grow to `weight` times the other's, as it loses more by short ones.
  Role favoured = Role::src;
  std::size_t weight = 1;
  /// The most axes on which a tile is longer than 1, besides an indexed one.
  std::size_t axes = SIZE_MAX;
  /// If given, a length for each axis: the box that no tile may cut, even to keep to `elements`.
  std::span<const std::size_t> cell{};
};

/// The tiles of one move, which are numbered with the last axis fastest.
class Grid {
 public:
  Grid() = default;
  Grid(const Move& move, const TileLimits& limits);

  /// A whole tile's length on an axis. Those at the move's edges are cut short.
  std::size_t length(std::size_t axis) const { return lengths_[axis]; }
  std::size_t count() const { return count_; }
  /// `move` has the axes that the grid was made for.
  Move tile(const Move& move, std::size_t number) const;
  std::size_t tile_size(const Move& move, std::size_t number) const;

 private:
  SmallVector<std::size_t, 4> lengths_;
  std::size_t count_ = 0;
};

/// A move's axes from the fastest to the slowest on one side. An indexed one is last.
SmallVector<std::size_t, 4> fastest_first(const Move& move, Role role);

/// `size` elements of a flat move, from `first` on.
Move part_of(const Move& flat, std::size_t first, std::size_t size);

struct TwoSteps {
  Move into_buffer;
  Move out_of_buffer;
};

/// How often a buffer holds an element that the source repeats.
enum class Repeats { once, each_time };

/// The buffer holds the elements without gaps, in the order of the side `order`, so the step on the
/// other side does any permuting.
TwoSteps through_buffer(const Move& move, const Side& buffer, Role order,
                        Repeats repeats = Repeats::once);

}  // namespace tonnage::detail
