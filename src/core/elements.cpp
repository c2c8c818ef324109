#include "core/elements.hpp"

#include <algorithm>
#include <numeric>

namespace tonnage::detail {
namespace {

/// The place at which a walk through some elements has arrived.
struct Cursor {
  std::uintptr_t start;
  std::span<const Axis> axes;  // Collapsed.
  std::size_t first;

  /// The elements for each index of the first axis.
  std::size_t step() const {
    std::size_t size = 1;
    for (const Axis& axis : axes.subspan(1)) {
      size *= axis.length;
    }
    return size;
  }
  Cursor later(std::size_t count) const { return {start, axes, first + count}; }
  /// Within the current index of the first axis.
  Cursor inside() const {
    return {stepped(start, first / step(), axes[0].stride), axes.subspan(1), first % step()};
  }
  std::uintptr_t address() const { return axes.empty() ? start : inside().address(); }
  /// From an element to the one `count` later, where that is a multiple of the step.
  std::ptrdiff_t stride_over(std::size_t count) const {
    return static_cast<std::ptrdiff_t>(count / step()) * axes[0].stride;
  }
};

/// Both sides repeat their pattern after any common multiple of their steps, which makes an axis of
/// the move. Within one such period, the side with the larger step gives up its first axis.
void pair_ranges(Cursor dst, Cursor src, std::size_t size, const Move& outer,
                 std::vector<Move>& moves) {
  if (size == 1) {
    Move& move = moves.emplace_back(outer);
    move.dst.start = dst.address();
    move.src.start = src.address();
    move.normalise();
    return;
  }
  const std::size_t dst_step = dst.step();
  const std::size_t src_step = src.step();
  const std::size_t factor = dst_step / std::gcd(dst_step, src_step);
  std::size_t done = 0;
  if (factor <= size / 2 / src_step) {
    const std::size_t period = factor * src_step;
    Move repeated = outer;
    repeated.axes.push_back({size / period, dst.stride_over(period), src.stride_over(period)});
    pair_ranges(dst, src, period, repeated, moves);
    done = size - size % period;
  }
  const bool cuts_dst = dst_step >= src_step;
  const std::size_t step = std::max(dst_step, src_step);
  for (std::size_t count = 0; done < size; done += count) {
    const Cursor to = dst.later(done);
    const Cursor from = src.later(done);
    count = std::min(size - done, step - (cuts_dst ? to : from).first % step);
    pair_ranges(cuts_dst ? to.inside() : to, cuts_dst ? from : from.inside(), count, outer, moves);
  }
}

}  // namespace

Elements::Elements(const Span& span)
    : side(side_of(span.data(), span.dtype(), span.device())),
      encoding(&Encoding::of(span.dtype())),
      size(span.size()),
      is_writable(!span.is_read_only()),
      has_shape(false) {
  if (!span.is_contiguous()) {  // It may begin within a row.
    first = span.row_size() - span.run(0).size();
    side.start -= first * element_size(span.dtype());
    layout.push_back(
        {(first + size - 1) / span.row_size() + 1, static_cast<std::ptrdiff_t>(span.pitch())});
  }
  layout.push_back({span.row_size(), side.element_bytes()});
}

Elements::Elements(const Side& origin, const Encoding& stored_as, Layout in_elements, bool writable)
    : side(origin),
      encoding(&stored_as),
      layout(std::move(in_elements)),
      size(layout.size()),
      is_writable(writable) {
  for (Axis& axis : layout) {
    axis.stride = size != 0 && axis.length > 1 ? axis.stride * side.element_bytes() : 0;
  }
}

Elements Elements::range(std::size_t index, std::size_t count) const {
  Elements part = *this;
  part.first += index;
  part.size = count;
  part.has_shape = false;
  return part;
}

std::uintptr_t Elements::address_of(std::size_t index) const {
  std::uintptr_t address = side.start;
  index += first;
  for (std::size_t axis = layout.rank(); axis-- > 0; index /= layout[axis].length) {
    address = stepped(address, index % layout[axis].length, layout[axis].stride);
  }
  return address;
}

Elements source_of(const Move& move, const Encoding& encoding) {
  Layout layout;
  for (const MoveAxis& axis : move.axes) {
    layout.push_back({axis.length, axis.src_stride / move.src.element_bytes()});
  }
  return {move.src, encoding, std::move(layout), false};
}

void pair_up(const Elements& dst, const Elements& src, const Move& model,
             std::vector<Move>& moves) {
  if (dst.size == 0) {
    return;
  }
  Move outer = model;
  outer.dst = dst.side;
  outer.src = src.side;
  const Layout to = dst.layout.collapsed();
  const Layout from = src.layout.collapsed();
  pair_ranges({dst.side.start, {to.begin(), to.end()}, dst.first},
              {src.side.start, {from.begin(), from.end()}, src.first}, dst.size, outer, moves);
}

}  // namespace tonnage::detail
