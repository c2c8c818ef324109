#include "diff/pieces.hpp"

#include <algorithm>
#include <utility>

namespace tonnage::cli {
namespace {

/// The shape of all pieces but those at the far edges. The last axes are as whole as they can be,
/// for long runs in a row-major file. But a single row would be no run at all in a file of Fortran
/// order, and a read can't ask for a tensor's order, so a piece always spans some rows.
Shape shape_of_pieces(Shape shape, std::size_t capacity) {
  constexpr std::size_t enough_rows = 64;
  if (shape.empty()) {
    return shape;
  }
  const std::size_t most_in_a_row = capacity / std::min({shape[0], enough_rows, capacity});
  std::size_t row_size = 1;
  for (std::size_t axis = shape.size() - 1; axis > 0; --axis) {
    shape[axis] = std::min(shape[axis], most_in_a_row / row_size);
    row_size *= shape[axis];
  }
  shape[0] = std::min(shape[0], capacity / row_size);
  return shape;
}

}  // namespace

std::vector<Piece> cut_into_pieces(const Shape& shape, std::size_t capacity) {
  if (std::ranges::count(shape, 0) != 0) {
    return {};
  }
  const Shape full = shape_of_pieces(shape, capacity);
  std::vector<Piece> pieces(1);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    for (const Piece& outer : std::exchange(pieces, {})) {
      for (std::size_t begin = 0; begin < shape[axis]; begin += full[axis]) {
        Piece& piece = pieces.emplace_back(outer);
        piece.box.push_back({begin, std::min(full[axis], shape[axis] - begin)});
        piece.size *= piece.box.back().count;
      }
    }
  }
  return pieces;
}

std::vector<std::size_t> Piece::indices_in_tensor(std::size_t position) const {
  std::vector<std::size_t> indices(box.size());
  for (std::size_t axis = box.size(); axis-- > 0; position /= box[axis].count) {
    indices[axis] = box[axis].begin + position % box[axis].count;
  }
  return indices;
}

}  // namespace tonnage::cli
