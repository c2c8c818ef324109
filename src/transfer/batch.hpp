// Checks the copies that one call asks for, and turns them into moves. Nothing here touches memory.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/elements.hpp"
#include "core/scratch.hpp"
#include "core/tiles.hpp"

namespace tonnage::transfer {

using detail::Elements;
using detail::Indices;
using detail::Move;
using detail::Role;

/// A copy between ranges that overlap, both of which run from low addresses to high ones.
struct Shift {
  Elements dst;
  Elements src;
  std::size_t number;
};

/// Each `add` throws ValueError, TypeError or IndexError for a copy that can't be done.
class Batch {
 public:
  /// `count` copies will be added. If there are several, messages start with `what` and a number.
  Batch() = default;
  explicit Batch(std::size_t count, std::string_view what = "copy");

  void add(const Span& dst, const Span& src);
  void add(const Elements& dst, const Elements& src, detail::ConversionLosses* losses = nullptr);
  /// Index i on the other side's first axis pairs with `rows[i]` on that of the side `indexed`. Of
  /// several writes to one row, the last counts.
  void add_rows(const Elements& dst, const Elements& src, Role indexed, Indices rows,
                detail::ConversionLosses* losses = nullptr);

  /// Throws ValueError if a destination overlaps either side of another copy. Leaves in `moves`
  /// none that belongs to a shift, and of a quantised source only boxes. A move from a joined
  /// tensor to memory becomes moves from its pieces. One to a file stays whole, so that the file is
  /// written in order, and each of its tiles is cut when it is read. So does any move that
  /// quantises, which is then all of its weight.
  void finish();

  std::vector<Move> moves;
  std::vector<Shift> shifts;
  /// What the moves' `rows` point into.
  std::vector<Indices> indices;
  /// Set if the destinations are sinks that take their bytes only from first to last.
  bool writes_in_order = false;

 private:
  template <class Step>
  void next_copy(const Step& step);
  void add_shift(Elements dst, Elements src, std::size_t first_move);

  std::string_view what_ = "copy";
  bool is_numbered_ = false;
  std::size_t number_ = 0;
};

/// Whether two spans can be copied as one flat move, with nothing to refuse.
inline bool is_simple_pair(const Span& dst, const Span& src) {
  const auto to = reinterpret_cast<std::uintptr_t>(dst.data());
  const auto from = reinterpret_cast<std::uintptr_t>(src.data());
  return dst.is_contiguous() && src.is_contiguous() && dst.size() == src.size() &&
         dst.size() != 0 && !dst.is_read_only() &&
         (to + dst.nbytes() <= from || from + src.nbytes() <= to);
}

}  // namespace tonnage::transfer
