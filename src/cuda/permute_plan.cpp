#include "cuda/permute_plan.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <tonnage/interop/sizes.hpp>
#include <utility>

#include "core/tiles.hpp"

namespace tonnage::cuda {
namespace {

using detail::Move;
using detail::Role;
/// For each of the move's axes, its stride in a shared buffer.
using SharedStrides = std::array<unsigned, launch_axes>;

constexpr unsigned widest_word = 16;
constexpr unsigned line_bytes = 128;
constexpr unsigned warp = 32;

Level level_of(const Move& move, const PermutePlan& plan, std::size_t axis) {
  const GridAxis& grid = plan.axes[axis];
  return {grid.tile_length,
          static_cast<unsigned>((move.axes[axis].length - 1) % grid.tile_length + 1),
          grid.edge_bit};
}

/// Chooses the strands' level among the first `choices`: the last with which no thread gets two
/// strands, or else the one that makes the fewest. At least `together` start on neighbouring items.
template <unsigned Count>
void plan_strands(Strands<Count>& strands, unsigned choices, unsigned together) {
  unsigned items = 1;
  for (Level& level : strands.levels) {
    level.starts = Divisor(level.length);
    items *= level.length;
  }
  strands.count = items;
  for (unsigned at = 0; at < choices; ++at) {
    const unsigned length = strands.levels[at].length;
    const unsigned others = items / length;
    const unsigned own =
        std::min(length, std::max(tile_threads / others / together, 1U) * together);
    if (own * others <= std::max(strands.count, tile_threads)) {
      strands.count = own * others;
      strands.along = at;
      strands.step = own;
    }
    together = static_cast<unsigned>(detail::divide_up(together, length));
  }
  Level& along = strands.levels[strands.along];
  along.starts = Divisor(strands.step);
  strands.near_step = strands.step * along.near_stride;
  strands.far_step = strands.step * along.far_stride;
}

/// Also fills `in_shared`, for the axes on which a tile is longer than 1.
TileSide plan_side(const Move& move, Role role, const PermutePlan& plan, SharedStrides& in_shared) {
  const detail::Side& place = role == Role::dst ? move.dst : move.src;
  TileSide side{};
  side.data = detail::pointer_to(place.start);
  side.rows = place.rows;
  const auto element = static_cast<unsigned>(place.element_bytes());
  Level run{element, element};                         // In bytes, until the word is known.
  std::uintptr_t aligned = place.start | widest_word;  // A word divides all that is put in here.
  bool run_can_grow = true;
  unsigned levels = 1;
  for (const std::size_t at : detail::fastest_first(move, role)) {
    Level level = level_of(move, plan, at);
    const std::ptrdiff_t stride =
        role == Role::dst ? move.axes[at].dst_stride : move.axes[at].src_stride;
    const bool is_indexed = at == 0 && side.rows != nullptr;
    // Short runs join, so that they fill whole words. Others stay apart, so that they can be
    // padded.
    if (run_can_grow && level.length > 1 && !is_indexed && std::cmp_equal(stride, run.length) &&
        (run.length == element || run.length % widest_word != 0)) {
      in_shared.at(at) = run.length;
      run = {run.length * level.length, run.length * level.edge_length, level.edge_bit};
      run_can_grow = plan.axes[at].tiles.value == 1;
      continue;
    }
    run_can_grow = false;
    aligned |= move.axes[at].length > 1 || is_indexed ? static_cast<std::uintptr_t>(stride) : 0;
    if (level.length > 1 || is_indexed) {
      // With this padding, threads that go down a column meet different banks of shared memory.
      const unsigned padding = move.permutes() && run.length % 64 == 0 ? widest_word : 0;
      level.near_stride = levels == 1 ? run.length + padding : side.shared_bytes;
      in_shared.at(at) = level.length > 1 ? level.near_stride : 0;
      side.shared_bytes = level.near_stride * level.length;
      (is_indexed ? side.row_stride : level.far_stride) = stride;
      side.words.levels[is_indexed ? tile_axes : levels++] = level;
    }
  }
  side.shared_bytes =
      static_cast<unsigned>(detail::round_up(std::max(side.shared_bytes, run.length), widest_word));
  const unsigned word = 1U << std::countr_zero(aligned | run.length | run.edge_length);
  side.word_bytes = word;
  side.words.levels[0] = {run.length / word, run.edge_length / word, run.edge_bit, {}, word, word};
  plan_strands(side.words, levels, std::min(warp, line_bytes / word));
  return side;
}

Strands<tile_axes> plan_turn(const Move& move, const PermutePlan& plan, const SharedStrides& in,
                             const SharedStrides& out) {
  Strands<tile_axes> turn{};
  for (unsigned at = 0, levels = 0; at < plan.axis_count; ++at) {
    if (plan.axes[at].tile_length > 1) {
      Level& level = turn.levels[levels++] = level_of(move, plan, at);
      level.near_stride = out.at(at);
      level.far_stride = in.at(at);
    }
  }
  // Neighbours go along the destination's fastest axis, unless that is too short to fill a warp.
  std::ranges::sort(turn.levels, {}, [](const Level& level) {
    return std::pair(warp - std::min(warp, level.length), level.near_stride);
  });
  plan_strands(turn, tile_axes, warp);
  return turn;
}

}  // namespace

Divisor::Divisor(unsigned by) : value(by), shift(static_cast<unsigned>(std::bit_width(by - 1))) {
  magic = static_cast<unsigned>((((std::uint64_t{1} << shift) - by) << 32) / by + 1);
}

PermutePlan plan_permute(const Move& move) {
  const std::size_t element = std::max(element_size(move.dst.dtype), element_size(move.src.dtype));
  const detail::Grid grid(
      move, {.elements = tile_bytes / element, .axes = tile_axes - (move.is_indexed() ? 1 : 0)});
  PermutePlan plan{};
  plan.axis_count = static_cast<unsigned>(move.axes.size());
  plan.tiles = static_cast<unsigned>(grid.count());
  for (unsigned at = 0; at < plan.axis_count; ++at) {
    const auto [length, dst_stride, src_stride] = move.axes[at];
    const std::size_t tile = grid.length(at);
    const auto step = [&](const detail::Side& side, std::ptrdiff_t stride) {
      return at == 0 && side.rows != nullptr ? 0 : static_cast<std::ptrdiff_t>(tile) * stride;
    };
    plan.axes[at] = {Divisor(static_cast<unsigned>(detail::divide_up(length, tile))),
                     static_cast<unsigned>(tile), 1U << at, step(move.dst, dst_stride),
                     step(move.src, src_stride)};
  }
  SharedStrides in{};
  SharedStrides out{};
  plan.src = plan_side(move, Role::src, plan, in);
  plan.dst = plan_side(move, Role::dst, plan, out);
  plan.turns = move.converts() || in != out;
  plan.turn = plan_turn(move, plan, in, out);
  return plan;
}

}  // namespace tonnage::cuda
