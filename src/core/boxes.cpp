#include "core/boxes.hpp"

#include <algorithm>
#include <tonnage/interop/sizes.hpp>
#include <utility>

namespace tonnage::detail {
namespace {

/// One axis of a move, as steps forward through the tensor's positions.
struct Walk {
  std::size_t count;
  std::size_t positions;
  std::ptrdiff_t dst_stride;
};

/// A part of a move that may not be a box yet.
struct Walks {
  std::size_t position;
  std::uintptr_t dst;
  SmallVector<Walk, 4> axes;

  /// The same with only `count` indices of one axis, from `first` on.
  Walks part(std::size_t axis, std::size_t first, std::size_t count) const {
    Walks part = *this;
    part.position += first * axes[axis].positions;
    part.dst = stepped(dst, first, axes[axis].dst_stride);
    part.axes[axis].count = count;
    return part;
  }
};

class BoxCutter {
 public:
  BoxCutter(const Shape& shape, const Side& dst, const std::function<void(const Box&)>& visit)
      : tensor_(Layout::row_major(shape)), dst_(dst), visit_(visit) {}

  void cut(Walks walks) const {
    std::ranges::sort(walks.axes, std::greater(), &Walk::positions);
    Box box{{}, dst_};
    box.dst.start = walks.dst;
    box.dst.rows = nullptr;
    for (std::size_t axis = 0; axis < tensor_.rank(); ++axis) {
      box.axes.push_back({walks.position / stride_of(axis) % tensor_[axis].length});
    }
    // The longest steps come first, so an axis of the box that is taken has the longer ones.
    std::size_t previous = 0;
    for (std::size_t at = 0; at < walks.axes.size(); ++at) {
      const auto [count, positions, dst_stride] = walks.axes[at];
      if (count == 1) {
        continue;
      }
      const std::size_t axis = axis_of(positions);
      if (positions == 0 || positions % stride_of(axis) != 0) {
        return cut_by_index(walks, at);
      }
      BoxAxis& range = box.axes[axis];
      if (range.count != 1) {
        return cut_by_index(walks, previous);
      }
      range = {range.begin, count, positions / stride_of(axis), dst_stride};
      if (range.last() >= tensor_[axis].length) {
        return cut_at_wraps(walks, at, range, tensor_[axis].length);
      }
      previous = at;
    }
    visit_(box);
  }

 private:
  std::size_t stride_of(std::size_t axis) const {
    return static_cast<std::size_t>(tensor_[axis].stride);
  }

  /// The slowest axis whose index changes with a step of that many positions.
  std::size_t axis_of(std::size_t positions) const {
    std::size_t axis = 0;
    while (axis + 1 < tensor_.rank() && stride_of(axis) > positions) {
      ++axis;
    }
    return axis;
  }

  void cut_by_index(const Walks& walks, std::size_t at) const {
    for (std::size_t index = 0; index < walks.axes[at].count; ++index) {
      cut(walks.part(at, index, 1));
    }
  }

  /// The walk runs past the end of an axis of that length, and so on through the slower axes.
  /// Whole laps that are alike become an axis of their own.
  void cut_at_wraps(const Walks& walks, std::size_t at, BoxAxis range, std::size_t length) const {
    for (std::size_t done = 0, count = 0; done < range.count; done += count) {
      const std::size_t index = (range.begin + done * range.step) % length;
      const std::size_t lap = divide_up(length - index, range.step);
      const std::size_t laps = lap * range.step == length ? (range.count - done) / lap : 0;
      count = std::min(lap, range.count - done);
      Walks part = walks.part(at, done, count);
      if (laps > 1) {
        const Walk walk = walks.axes[at];
        part.axes.push_back(
            {laps, lap * walk.positions, static_cast<std::ptrdiff_t>(lap) * walk.dst_stride});
        count *= laps;
      }
      cut(std::move(part));
    }
  }

  Layout tensor_;
  const Side& dst_;
  const std::function<void(const Box&)>& visit_;
};

}  // namespace

void for_each_box(const Move& move, const Shape& shape,
                  const std::function<void(const Box&)>& visit) {
  const BoxCutter cutter(shape, move.dst, visit);
  const std::size_t outer = move.is_indexed() ? 1 : 0;
  for_each_index(move, move.axes.size() - outer, [&](std::uintptr_t dst, std::uintptr_t src) {
    Walks walks{0, dst, {}};
    for (MoveAxis axis : std::span(move.axes.begin() + outer, move.axes.end())) {
      if (axis.src_stride < 0) {
        src = stepped(src, axis.length - 1, axis.src_stride);
        walks.dst = stepped(walks.dst, axis.length - 1, axis.dst_stride);
        axis = {axis.length, -axis.dst_stride, -axis.src_stride};
      }
      walks.axes.push_back({axis.length,
                            static_cast<std::size_t>(axis.src_stride / move.src.element_bytes()),
                            axis.dst_stride});
    }
    walks.position = src / element_size(move.src.dtype);
    cutter.cut(std::move(walks));
  });
}

}  // namespace tonnage::detail
