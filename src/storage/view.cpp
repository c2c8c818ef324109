#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/view.hpp>

namespace tonnage {
namespace {

/// How many elements lie below the one whose indices are all 0, and from the lowest to the highest.
struct Reach {
  std::size_t below = 0;
  std::size_t all = 1;
};

Reach reach_of(const Layout& layout, DType dtype) {
  if (layout.rank() > max_axes) {
    throw ValueError(fmt::format("an array may have {} axes, and this has more", max_axes));
  }
  if (std::any_of(layout.begin(), layout.end(), [](Axis axis) { return axis.length == 0; })) {
    return {0, 0};
  }
  const std::size_t most = detail::max_bytes / element_size(dtype);
  Reach reach;
  std::size_t size = 1;
  for (const Axis axis : layout) {
    const auto step = static_cast<std::size_t>(axis.stride);
    std::size_t length = 0;
    if (__builtin_mul_overflow(size, axis.length, &size) || size > most ||
        __builtin_mul_overflow(axis.length - 1, axis.stride < 0 ? 0 - step : step, &length) ||
        length > most - reach.all) {
      throw ValueError("this array's shape and strides overflow the limit of 2^63 - 1 bytes");
    }
    reach.all += length;
    reach.below += axis.stride < 0 ? length : 0;
  }
  return reach;
}

}  // namespace

View::View(const void* data, DType dtype, Layout layout, Device device)
    : data_(data),
      encoding_(&Encoding::of(dtype)),
      layout_(std::move(layout)),
      device_(Span(data, reach_of(layout_, dtype).all, dtype, device).device()) {}

View::View(void* data, DType dtype, Layout layout, Device device)
    : View(static_cast<const void*>(data), dtype, std::move(layout), device) {
  writable_ = true;
}

View::View(const Storage& storage, Layout layout, std::size_t offset)
    : data_(nullptr),
      encoding_(&Encoding::of(storage.dtype())),
      layout_(std::move(layout)),
      device_(storage.device()),
      writable_(!storage.is_read_only()),
      storage_(storage.is_view() ? storage : storage.view(storage.dtype())) {
  const auto [below, all] = reach_of(layout_, dtype());
  if (offset < below || offset > storage_->size() || all > storage_->size() - (offset - below)) {
    throw IndexError(fmt::format("a view of shape {} at index {} doesn't fit in a size of {}",
                                 shape(), offset, storage_->size()));
  }
  data_ = static_cast<const std::byte*>(storage_->data()) + offset * element_size(dtype());
}

View::View(const Array& array) : View(array.storage(), Layout::row_major(array.shape())) {
  encoding_ = &array.encoding();
}

Span View::extent() const {
  const auto [below, all] = reach_of(layout_, dtype());
  const void* const lowest = static_cast<const std::byte*>(data_) - below * element_size(dtype());
  return writable_ ? Span(const_cast<void*>(lowest), all, dtype(), device_)
                   : Span(lowest, all, dtype(), device_);
}

View View::slice(std::size_t axis, std::size_t begin, std::size_t end, std::size_t step) const {
  check_axis(axis);
  if (begin > end || end > layout_[axis].length || step == 0) {
    throw IndexError(fmt::format("shape {} has no range {} to {}, in steps of {}, on axis {}",
                                 shape(), begin, end, step, axis));
  }
  const std::size_t block = encoding_->block_elements;
  keep_blocks(axis + 1 != layout_.rank() || (step == 1 && begin % block == 0 && end % block == 0));
  View part = *this;
  Axis& cut = part.layout_[axis];
  cut.length = detail::divide_up(end - begin, step);
  part.advance(axis, begin);
  cut.stride *= cut.length > 1 && size() != 0 ? static_cast<std::ptrdiff_t>(step) : 1;
  return part;
}

View View::permute(std::span<const std::size_t> order) const {
  std::vector<bool> is_taken(layout_.rank());
  View turned = *this;
  for (std::size_t at = 0; at < std::max(order.size(), layout_.rank()); ++at) {
    if (order.size() != layout_.rank() || order[at] >= order.size() || is_taken[order[at]]) {
      throw IndexError(fmt::format("{} is not an order of the axes of shape {}", order, shape()));
    }
    is_taken[order[at]] = true;
    turned.layout_[at] = layout_[order[at]];
  }
  keep_blocks(order.empty() || order.back() + 1 == order.size());
  return turned;
}

View View::flip(std::size_t axis) const {
  check_axis(axis);
  keep_blocks(axis + 1 != layout_.rank());
  View flipped = *this;
  if (layout_[axis].length > 1 && size() != 0) {
    flipped.advance(axis, layout_[axis].length - 1);
    flipped.layout_[axis].stride = -layout_[axis].stride;
  }
  return flipped;
}

View View::broadcast(const Shape& shape) const {
  View repeated = *this;
  repeated.layout_ = {};
  bool fits = shape.size() >= layout_.rank();
  for (std::size_t at = 0; fits && at < shape.size(); ++at) {
    const std::size_t from_end = shape.size() - at;
    const Axis old = from_end <= layout_.rank() ? layout_[layout_.rank() - from_end] : Axis{1, 0};
    fits = old.length == shape[at] || old.length == 1;
    repeated.layout_.push_back({shape[at], old.length == 1 ? 0 : old.stride});
  }
  if (!fits) {
    throw ValueError(fmt::format("can't broadcast shape {} to {}", this->shape(), shape));
  }
  reach_of(repeated.layout_, dtype());
  return repeated;
}

View View::as(const Encoding& encoding) const {
  if (encoding.dtype != dtype()) {
    throw TypeError(fmt::format("elements of {} can't hold {}", name(dtype()), encoding.name));
  }
  encoding.shape_of_numbers(shape());
  View other = *this;
  other.encoding_ = &encoding;
  return other;
}

void View::check_axis(std::size_t axis) const {
  if (axis >= layout_.rank()) {
    throw IndexError(fmt::format("shape {} has no axis {}", shape(), axis));
  }
}

void View::keep_blocks(bool keeps_them) const {
  if (!keeps_them && encoding_->block_numbers != 1) {
    throw ValueError(fmt::format(
        "this would break up the blocks of {}, which lie along the last axis", encoding_->name));
  }
}

void View::advance(std::size_t axis, std::size_t index) {
  if (size() != 0) {
    data_ = static_cast<const std::byte*>(data_) +
            static_cast<std::ptrdiff_t>(index * element_size(dtype())) * layout_[axis].stride;
  }
}

}  // namespace tonnage
