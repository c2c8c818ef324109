// Turns a move from a tensor into boxes of that tensor.
//
// The elements of a tensor that is joined from pieces, or decoded from planes, have no addresses. A
// move's side names them by their positions in row-major order, so slicing, pairing and tiling work
// as for any other side. Pieces and planes are found by the indices on each axis, which a box has.
#pragma once

#include <functional>
#include <tonnage/layout.hpp>

#include "core/move.hpp"

namespace tonnage::detail {

/// `count` indices on one of a tensor's axes, `step` apart.
struct BoxAxis {
  std::size_t begin = 0;
  std::size_t count = 1;
  std::size_t step = 1;
  /// The bytes in the destination from one of these indices to the next.
  std::ptrdiff_t dst_stride = 0;

  std::size_t last() const { return begin + (count - 1) * step; }
};

/// Some of a tensor's elements, and where they go.
struct Box {
  /// One for each of the tensor's axes.
  SmallVector<BoxAxis, 4> axes;
  Side dst;
};

/// Calls `visit` with boxes that together make up the move, whose source is a tensor of that shape.
/// A slice is one box, a flat range is at most two for each axis, and a gather is one for each row.
void for_each_box(const Move& move, const Shape& shape,
                  const std::function<void(const Box&)>& visit);

}  // namespace tonnage::detail
