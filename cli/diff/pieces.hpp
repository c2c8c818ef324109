// Cuts a tensor into boxes that fit a buffer.
#pragma once

#include <cstddef>
#include <tonnage/checkpoint.hpp>
#include <vector>

namespace tonnage::cli {

struct Piece {
  /// Where in the whole tensor the element lies that has this row-major position in the piece.
  std::vector<std::size_t> indices_in_tensor(std::size_t position) const;

  /// The indices on each of the tensor's axes.
  std::vector<Steps> box{};
  /// The number of elements.
  std::size_t size = 1;
};

/// Each piece has at most `capacity` elements. An empty tensor has no piece.
std::vector<Piece> cut_into_pieces(const Shape& shape, std::size_t capacity);

}  // namespace tonnage::cli
