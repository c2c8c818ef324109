// How a packed weight lies in memory.
//
// The planes of a quantised weight lie in several tensors of its files. Packed, they lie in one
// block of bytes, so that one copy moves the weight. A packing says how that block is filled and
// how it is decoded. It holds offsets and no addresses, so it serves every copy of the block.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "encodings/quantised.hpp"

namespace tonnage::detail {

struct Packing {
  /// The shape of the numbers, and the dtype that they are decoded to by default.
  Shape shape;
  DType dtype{};
  std::string_view encoding{};
  /// The size of the block, and of the planes in it without the padding between them.
  std::size_t bytes = 0;
  std::size_t stored_bytes = 0;
  /// The boxes that make up the weight. Their planes start at offsets in the block, and their
  /// destinations count the numbers in row-major order. Most weights have one part, and a stack of
  /// experts has one or two for each.
  std::vector<Decoding> parts{};
  /// If set, the parts give the numbers in another order, and the weight is this view of those.
  std::optional<Layout> turn{};
  /// The moves that fill the block from a checkpoint's sources. Their destinations are offsets.
  std::vector<Move> reads{};
  /// Whether the block is laid out as lossless.hpp says. Then it has no parts.
  bool is_lossless = false;

  std::size_t size() const { return Layout::row_major(shape).size(); }
  /// Whether the weight is one part, whose numbers are stored in row-major order.
  bool is_row_major() const;
};

/// The packing of rows of GGUF's blocks, which lie without gaps. The encoding has a codec.
Packing packing_of_blocks(const Encoding& encoding, const Shape& shape, DType dtype);

/// One of a packing's parts, for a block at `block` and for row-major numbers from `dst` on.
Decoding placed(Decoding part, std::uintptr_t block, const Side& dst);

/// Rows of a row-major part that a kernel picks by indices in the GPU's memory.
struct Lookup {
  const std::int64_t* indices;
  std::size_t count;
  /// The numbers in a row of the weight. If the part has more columns, it is one long row that
  /// holds them all, and this is a multiple of eight.
  std::size_t row_size;
};

}  // namespace tonnage::detail
