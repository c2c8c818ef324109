#include "cpu/pack.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace tonnage::cpu {
namespace {

template <std::size_t Size>
void move_spaced(std::byte* dst, std::ptrdiff_t dst_step, const std::byte* src,
                 std::ptrdiff_t src_step, std::ptrdiff_t count) {
  if (dst_step == Size && src_step == Size) {
    std::memcpy(dst, src, static_cast<std::size_t>(count) * Size);
    return;
  }
  for (std::ptrdiff_t index = 0; index < count; ++index) {
    std::memcpy(dst + index * dst_step, src + index * src_step, Size);
  }
}

}  // namespace

void pack(const detail::Packing& job) {
  constexpr std::array movers{move_spaced<1>, move_spaced<2>, move_spaced<4>, move_spaced<8>,
                              move_spaced<16>};
  const std::size_t element = element_size(job.packed.dtype());
  const auto move = movers.at(std::countr_zero(element));
  const detail::Axes& axes = job.strided.axes;
  const auto step = static_cast<std::ptrdiff_t>(element);
  const std::ptrdiff_t inner_step = axes.back().stride * step;
  auto* const packed = static_cast<std::byte*>(const_cast<void*>(job.packed.data()));
  auto* const lowest = static_cast<std::byte*>(const_cast<void*>(job.strided.extent.data()));

  // Offsets wrap around as unsigned numbers, which serves for negative strides too.
  const auto stride = [&](std::size_t axis) { return static_cast<std::size_t>(axes[axis].stride); };
  std::array<std::size_t, detail::max_axes> indices{};
  std::size_t offset = job.strided.offset;
  for (std::size_t axis = axes.size(), rest = job.first; axis-- > 0; rest /= axes[axis].size) {
    indices.at(axis) = rest % axes[axis].size;
    offset += indices[axis] * stride(axis);
  }
  for (std::size_t done = 0; done < job.packed.size();) {
    std::size_t axis = axes.size() - 1;
    const std::size_t run = std::min(job.packed.size() - done, axes[axis].size - indices[axis]);
    const auto count = static_cast<std::ptrdiff_t>(run);
    if (job.way == detail::Packing::Way::gather) {
      move(packed + done * element, step, lowest + offset * element, inner_step, count);
    } else {
      move(lowest + offset * element, inner_step, packed + done * element, step, count);
    }
    done += run;
    indices[axis] += run;
    offset += run * stride(axis);
    for (; axis > 0 && indices[axis] == axes[axis].size; --axis) {
      indices[axis] = 0;
      ++indices[axis - 1];
      offset += stride(axis - 1) - axes[axis].size * stride(axis);
    }
  }
}

}  // namespace tonnage::cpu
