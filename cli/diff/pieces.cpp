#include "diff/pieces.hpp"

#include <algorithm>

namespace tonnage::cli {
namespace {

struct Cut {
  std::size_t axis;
  bool is_row_by_row;
};

/// A few long rows would be short runs in a file of Fortran order, and a read can't ask for a
/// tensor's order. So they are cut across, if that leaves long runs in a row-major file too.
Cut choose_cut(const Shape& shape, std::size_t size, std::size_t capacity) {
  constexpr std::size_t enough_rows = 64;
  const std::size_t long_run = capacity / 512;
  const std::size_t row_size = size / shape[0];
  if (row_size <= capacity / enough_rows) {
    return {0, false};
  }
  for (std::size_t axis = 1, inner = row_size; axis < shape.size(); ++axis) {
    inner /= shape[axis];
    if (capacity / (size / shape[axis]) * inner >= long_run) {
      return {axis, false};
    }
  }
  if (row_size <= capacity) {
    return {0, false};
  }
  auto axis = std::find_if(shape.begin() + 1, shape.end(),
                           [&](std::size_t length) { return row_size / length <= capacity; });
  axis = axis != shape.end() ? axis : std::max_element(shape.begin() + 1, shape.end());
  return {static_cast<std::size_t>(axis - shape.begin()), true};
}

}  // namespace

std::vector<Piece> cut_into_pieces(const TensorInfo& tensor, std::size_t capacity) {
  const Shape& shape = tensor.shape;
  const std::size_t size = tensor.nbytes / element_size(tensor.dtype);
  if (size <= capacity) {
    return std::vector<Piece>(size == 0 ? 0 : 1, {size});
  }
  const auto [axis, is_row_by_row] = choose_cut(shape, size, capacity);
  const std::size_t rows = is_row_by_row ? shape[0] : 1;
  const std::size_t size_per_index = size / rows / shape[axis];
  const std::size_t block = axis + 1 == shape.size() ? tensor.encoding().block_elements : 1;
  const std::size_t step = std::max<std::size_t>(capacity / size_per_index / block, 1) * block;
  std::vector<Piece> pieces;
  for (std::size_t row = 0; row < rows; ++row) {
    for (std::size_t begin = 0; begin < shape[axis]; begin += step) {
      const std::size_t end = std::min(begin + step, shape[axis]);
      pieces.push_back({(end - begin) * size_per_index, Slice{axis, begin, end},
                        is_row_by_row ? std::optional(row) : std::nullopt});
    }
  }
  return pieces;
}

std::size_t Piece::index_in_tensor(const Shape& shape, std::size_t index) const {
  if (!slice) {
    return index;
  }
  Shape own = shape;
  own[slice->axis] = slice->end - slice->begin;
  std::vector<std::size_t> indices = unravel(own, index);
  indices[0] += row.value_or(0);
  indices[slice->axis] += slice->begin;
  std::size_t position = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    position = position * shape[axis] + indices[axis];
  }
  return position;
}

std::vector<std::size_t> unravel(const Shape& shape, std::size_t index) {
  std::vector<std::size_t> indices(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) {
    indices[axis] = index % shape[axis];
  }
  return indices;
}

}  // namespace tonnage::cli
