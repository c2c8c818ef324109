#include "core/move.hpp"

#include <algorithm>
#include <cstdlib>

namespace tonnage::detail {

bool Move::permutes() const {
  return std::any_of(axes.begin() + (is_indexed() ? 1 : 0), axes.end(), [&](const MoveAxis& axis) {
    return axis.src_stride != 0 && std::abs(axis.src_stride) < std::abs(axes.back().src_stride);
  });
}

void Move::normalise() {
  const std::size_t fixed = is_indexed() ? 1 : 0;
  for (MoveAxis& axis : std::span(axes.begin() + fixed, axes.end())) {
    if (axis.dst_stride < 0 && axis.length > 1) {
      dst.start = stepped(dst.start, axis.length - 1, axis.dst_stride);
      src.start = stepped(src.start, axis.length - 1, axis.src_stride);
      axis = {axis.length, -axis.dst_stride, -axis.src_stride};
    }
  }
  std::sort(axes.begin() + fixed, axes.end(),
            [](const MoveAxis& a, const MoveAxis& b) { return a.dst_stride > b.dst_stride; });
  MoveAxes fewer(std::span<const MoveAxis>(axes.begin(), fixed));
  for (const MoveAxis& axis : std::span(axes.begin() + fixed, axes.end())) {
    if (axis.length == 1) {
      continue;
    }
    if (fewer.size() > fixed && src.quantised == nullptr &&
        stepped(0, 1, fewer.back().dst_stride) == stepped(0, axis.length, axis.dst_stride) &&
        stepped(0, 1, fewer.back().src_stride) == stepped(0, axis.length, axis.src_stride)) {
      fewer.back() = {fewer.back().length * axis.length, axis.dst_stride, axis.src_stride};
    } else {
      fewer.push_back(axis);
    }
  }
  if (fewer.size() == fixed) {
    fewer.push_back({1, dst.element_bytes(), src.element_bytes()});
  }
  axes = std::move(fewer);
}

}  // namespace tonnage::detail
