// The geometry of the kernel that permutes: how a move is cut into tiles, and how a tile lies in
// global and in shared memory. It is worked out on the host, once for each launch.
//
// A block reads a tile in the source's order, in the widest words that its alignment allows. It
// turns and converts the tile from one shared buffer into another, and writes that in the
// destination's order. So both sides are coalesced, whatever the permutation.
//
// Finding an item of a tile takes ten times the instructions that moving it does. So in each of the
// three steps a thread finds one, and goes on from there at a fixed stride, which makes a strand.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/move.hpp"

// The kernel takes these structs as its argument, and device code can't call std::array's members.
// NOLINTBEGIN(*-c-arrays)
namespace tonnage::cuda {

inline constexpr unsigned tile_threads = 256;
/// Of a tile's elements in the wider dtype.
inline constexpr unsigned tile_bytes = 16 * 1024;
/// A tile is longer than 1 on at most this many axes.
inline constexpr unsigned tile_axes = 3;
/// A move with more takes several launches.
inline constexpr unsigned launch_axes = 8;

/// Divides numbers below 2^31 with a multiplication and a shift.
struct Divisor {
  Divisor() = default;
  explicit Divisor(unsigned by);

  unsigned value = 1;
  unsigned magic = 1;
  unsigned shift = 0;
};

/// One axis of the move.
struct GridAxis {
  Divisor tiles;
  unsigned tile_length;
  /// Stands for this axis among those on which a tile is the last, and so may be short.
  unsigned edge_bit;
  /// In bytes, from one tile to the next. 0 on an indexed side.
  std::ptrdiff_t dst_step;
  std::ptrdiff_t src_step;
};

/// An axis of a tile's items. A step moves them between a near place, in shared memory, and a far
/// one: global memory, or for the turn the source's buffer.
struct Level {
  unsigned length = 1;
  /// In the last tile on the axis that has this bit.
  unsigned edge_length = 1;
  unsigned edge_bit = 0;
  /// How many strands start on it: one at each index, unless they go along it.
  Divisor starts{};
  // In bytes.
  unsigned near_stride = 0;
  std::ptrdiff_t far_stride = 0;
};

/// How a block's threads share a tile's items. Neighbours start on the first level.
template <unsigned Count>
struct Strands {
  Level levels[Count];
  /// Of strands, in a whole tile.
  unsigned count;
  /// The level that they go along.
  unsigned along;
  // From one item of a strand to the next: in that level's indices, and in bytes.
  unsigned step;
  unsigned near_step;
  std::ptrdiff_t far_step;
};

/// One side of a tile. Its items are words, and the first level is a run of contiguous ones.
struct TileSide {
  std::byte* data;
  /// Null, or the last level's indices. That level then has no `far_stride`, and isn't `along`.
  const std::int64_t* rows;
  std::ptrdiff_t row_stride;
  Strands<tile_axes + 1> words;
  unsigned word_bytes;
  unsigned shared_bytes;
};

struct PermutePlan {
  GridAxis axes[launch_axes];
  unsigned axis_count;
  unsigned tiles;
  TileSide dst;
  TileSide src;
  /// False where the tile can leave as it came.
  bool turns;
  Strands<tile_axes> turn;
};

/// The move has at most `launch_axes` axes, and fewer than 2^31 tiles.
PermutePlan plan_permute(const detail::Move& move);

}  // namespace tonnage::cuda
// NOLINTEND(*-c-arrays)
