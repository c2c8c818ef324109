// Cuts a tensor into pieces that fit a buffer, and that one `ReadRequest` each can name.
#pragma once

#include <cstddef>
#include <optional>
#include <tonnage/checkpoint.hpp>
#include <vector>

namespace tonnage::cli {

struct Piece {
  /// The position in the whole tensor of this piece's element `index`. Both count in row-major
  /// order.
  std::size_t index_in_tensor(const Shape& shape, std::size_t index) const;

  /// The number of elements.
  std::size_t size = 0;
  /// Nothing for the whole tensor.
  std::optional<Slice> slice{};
  /// The only index on the first axis, where the slice is on another axis and alone is too large.
  std::optional<std::size_t> row{};
};

/// Each piece has at most `capacity` elements, unless even one row's slice of length 1 has more on
/// every axis. An empty tensor has no piece.
std::vector<Piece> cut_into_pieces(const TensorInfo& tensor, std::size_t capacity);

/// An element's index on each axis, from its position in row-major order.
std::vector<std::size_t> unravel(const Shape& shape, std::size_t index);

}  // namespace tonnage::cli
