// Cuts a tensor into boxes that fit a buffer.
#pragma once

#include <cstddef>
#include <tonnage/checkpoint.hpp>
#include <vector>

namespace tonnage::cli {

struct Piece {
  /// The position in the whole tensor of this piece's element `index`. Both count in row-major
  /// order.
  std::size_t index_in_tensor(const Shape& shape, std::size_t index) const;

  /// The indices on each of the tensor's axes.
  std::vector<Steps> box{};
  /// The number of elements.
  std::size_t size = 1;
};

/// Each piece has at most `capacity` elements. An empty tensor has no piece.
std::vector<Piece> cut_into_pieces(const Shape& shape, std::size_t capacity);

}  // namespace tonnage::cli
