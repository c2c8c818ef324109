#include "core/tiles.hpp"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <tonnage/interop/sizes.hpp>

namespace tonnage::detail {
namespace {

using AxisOrder = SmallVector<std::size_t, 4>;

/// A tile ends on a multiple of this where it can, so that the next starts aligned.
constexpr std::size_t tile_granule = 64;

/// Of a tile on one side: how many elements lie together, and the axis that would add to them.
struct Growth {
  std::size_t run = 1;
  std::optional<std::size_t> axis{};
};

void skip_to(Side& side, std::size_t index, std::ptrdiff_t stride, bool is_first_axis) {
  if (is_first_axis && side.rows != nullptr) {
    side.rows += index;
  } else {
    side.start = stepped(side.start, index, stride);
  }
}

}  // namespace

AxisOrder fastest_first(const Move& move, Role role) {
  AxisOrder order;
  for (std::size_t axis = move.axes.size(); axis-- > 0;) {
    order.push_back(axis);
  }
  if (role == Role::src) {
    // A stride of 0 wraps around, and so counts as the slowest.
    const auto key = [&](std::size_t axis) {
      return std::pair(static_cast<std::size_t>(std::abs(move.axes[axis].src_stride)) - 1, ~axis);
    };
    std::sort(order.begin(), order.end() - (move.is_indexed() ? 1 : 0),
              [&](std::size_t a, std::size_t b) { return key(a) < key(b); });
  }
  return order;
}

Grid::Grid(const Move& move, const TileLimits& limits) : count_(1) {
  const bool fits = move.size() <= limits.elements && move.axes.size() <= limits.axes;
  const auto cell = [&](std::size_t axis) { return limits.cell.empty() ? 1 : limits.cell[axis]; };
  std::size_t volume = 1;
  for (std::size_t axis = 0; axis < move.axes.size(); ++axis) {
    lengths_.push_back(fits ? move.axes[axis].length : cell(axis));
    volume *= cell(axis);
  }
  if (fits) {
    return;
  }
  const AxisOrder favoured = fastest_first(move, limits.favoured);
  const AxisOrder other = fastest_first(move, limits.favoured == Role::src ? Role::dst : Role::src);
  const auto is_counted = [&](std::size_t axis) { return axis != 0 || !move.is_indexed(); };
  std::size_t long_axes = 0;
  const auto growth_of = [&](const AxisOrder& order) {
    Growth growth;
    for (const std::size_t axis : order) {
      growth.run *= lengths_[axis];
      if (lengths_[axis] < move.axes[axis].length &&
          (lengths_[axis] > 1 || long_axes < limits.axes || !is_counted(axis))) {
        growth.axis = axis;
        break;
      }
    }
    return growth;
  };
  // Doubles the shorter run, for as long as there is room.
  while (true) {
    const Growth first = growth_of(favoured);
    const Growth second = growth_of(other);
    if (!first.axis) {
      break;
    }
    const std::size_t axis = first.run <= second.run * limits.weight ? *first.axis : *second.axis;
    std::size_t& length = lengths_[axis];
    const std::size_t rest = volume / length;
    std::size_t grown = std::min({2 * length, move.axes[axis].length, limits.elements / rest});
    const std::size_t granule = cell(axis) > 1 ? cell(axis) : tile_granule;
    grown -= grown > granule && grown < move.axes[axis].length ? grown % granule : 0;
    if (grown <= length) {
      break;
    }
    long_axes += length == 1 && is_counted(axis) ? 1 : 0;
    length = grown;
    volume = rest * grown;
  }
  for (std::size_t axis = 0; axis < lengths_.size(); ++axis) {
    count_ *= divide_up(move.axes[axis].length, lengths_[axis]);
  }
}

Move Grid::tile(const Move& move, std::size_t number) const {
  Move tile = move;
  if (count_ == 1) {
    return tile;
  }
  for (std::size_t at = lengths_.size(); at-- > 0;) {
    MoveAxis& axis = tile.axes[at];
    const std::size_t count = divide_up(axis.length, lengths_[at]);
    const std::size_t begin = number % count * lengths_[at];
    number /= count;
    skip_to(tile.dst, begin, axis.dst_stride, at == 0);
    skip_to(tile.src, begin, axis.src_stride, at == 0);
    axis.length = std::min(lengths_[at], axis.length - begin);
  }
  tile.normalise();
  return tile;
}

std::size_t Grid::tile_size(const Move& move, std::size_t number) const {
  return count_ == 1 ? move.size() : tile(move, number).size();
}

Move part_of(const Move& flat, std::size_t first, std::size_t size) {
  Move part = flat;
  part.dst.start = stepped(flat.dst.start, first, flat.axes[0].dst_stride);
  part.src.start = stepped(flat.src.start, first, flat.axes[0].src_stride);
  part.axes[0].length = size;
  return part;
}

TwoSteps through_buffer(const Move& move, const Side& buffer, Role order, Repeats repeats) {
  TwoSteps steps{move, move};
  auto& [in, out] = steps;
  in.dst = out.src = buffer;
  in.losses = in.converts() ? move.losses : nullptr;
  out.losses = out.converts() ? move.losses : nullptr;
  std::ptrdiff_t stride = buffer.element_bytes();
  if (move.is_flat()) {
    in.axes[0].dst_stride = out.axes[0].src_stride = stride;
    return steps;
  }
  for (const std::size_t at : fastest_first(move, order)) {
    MoveAxis& axis = in.axes[at];
    if (axis.src_stride == 0 && repeats == Repeats::once && (at != 0 || move.src.rows == nullptr)) {
      axis.length = 1;
      out.axes[at].src_stride = 0;
      continue;
    }
    axis.dst_stride = out.axes[at].src_stride = stride;
    if (order == Role::src && axis.src_stride < 0 && (at != 0 || move.src.rows == nullptr)) {
      // The buffer follows the source's addresses, and so holds this axis backwards too.
      in.dst.start = out.src.start = stepped(in.dst.start, axis.length - 1, stride);
      axis.dst_stride = out.axes[at].src_stride = -stride;
    }
    stride *= static_cast<std::ptrdiff_t>(axis.length);
  }
  in.normalise();
  out.normalise();
  return steps;
}

}  // namespace tonnage::detail
