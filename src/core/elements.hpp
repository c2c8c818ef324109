// One side of a copy as the caller described it, and how two of them become moves.
//
// Elements pair up in row-major order. Where one shape comes from the other by merging axes, that
// gives one move. Pitched spans, whose rows may differ in length, can give several.
#pragma once

#include <cstddef>
#include <tonnage/encoding.hpp>
#include <tonnage/layout.hpp>
#include <vector>

#include "core/move.hpp"

namespace tonnage::detail {

/// A range of a layout's elements, in memory or in a file.
struct Elements {
  explicit Elements(const Span& span);
  /// `in_elements` has strides that count elements.
  Elements(const Side& origin, const Encoding& stored_as, Layout in_elements, bool writable);

  /// `count` of them from `index` on, which count as flat.
  Elements range(std::size_t index, std::size_t count) const;
  /// The address of one, or its offset in the file.
  std::uintptr_t address_of(std::size_t index) const;
  /// Whether they lie in order and without gaps from `side.start` on.
  bool is_contiguous() const {
    return first == 0 && layout.collapsed() == Layout{{size, side.element_bytes()}};
  }

  Side side;
  const Encoding* encoding;
  /// Its strides are in bytes.
  Layout layout;
  std::size_t first = 0;
  std::size_t size;
  bool is_writable;
  /// False for those of a span, which pair with any shape of their size.
  bool has_shape = true;
};

/// Bytes that Tonnage only carries go to their own encoding, and to and from plain bytes. Throws
/// TypeError for any other copy of them.
void check_encodings(const Encoding& to, const Encoding& from);

/// The elements that a move reads, which has no indices.
Elements source_of(const Move& move, const Encoding& encoding);

/// Appends the moves that copy `src` to `dst`, which have one size. Each is a copy of `model`, with
/// its sides and axes filled in, after any axes that the model has.
void pair_up(const Elements& dst, const Elements& src, const Move& model, std::vector<Move>& moves);

}  // namespace tonnage::detail
