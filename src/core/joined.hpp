// A tensor that is made of pieces, as the source of a move.
//
// Each piece is a box of the tensor, and has a layout of its own. It lies in a file, as the shards
// of a distributed checkpoint do, or in a quantised or another joined tensor. A move from the
// tensor is cut into moves from the pieces that it touches. A tree finds those, so the other pieces
// cost no time.
#pragma once

#include <functional>
#include <tonnage/layout.hpp>
#include <vector>

#include "core/boxes.hpp"
#include "core/elements.hpp"

namespace tonnage::detail {

class Joined {
 public:
  struct Piece {
    /// The indices in the tensor of the piece's first element.
    Shape corner;
    /// Where that element lies.
    Side start;
    /// The strides count elements, and none is negative.
    Layout layout;
  };

  /// The pieces have the tensor's dtype and number of axes. Throws a FormatError unless they cover
  /// the tensor exactly once. Its message doesn't name the tensor.
  Joined(Shape shape, std::vector<Piece> pieces);

  /// The side of the tensor's first element. This object must outlive it.
  Side side() const;

  /// Appends moves from files and quantised weights, in place of one move from this tensor.
  void cut(const Move& move, std::vector<Move>& moves) const;
  /// Calls `visit` with the parts of the pieces that hold some of this tensor's elements.
  void for_each_part(const Elements& elements,
                     const std::function<void(const Elements&)>& visit) const;

 private:
  /// The indices on one axis from `begin` up to `end`.
  struct Extent {
    std::size_t begin;
    std::size_t end;
  };

  void arrange(std::size_t first, std::size_t end, std::size_t axis);
  template <class Visit>
  void find(const Box& box, std::size_t first, std::size_t end, const Visit& visit) const;
  void check_cover() const;

  Shape shape_;
  /// A k-d tree: the middle piece of a range is the root of that range.
  std::vector<Piece> pieces_;
  /// For each piece and axis, the extent of the range whose root the piece is.
  std::vector<Extent> extents_;
};

}  // namespace tonnage::detail
