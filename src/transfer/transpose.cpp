#include "transfer/transpose.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/scratch.hpp"
#include "core/sizes.hpp"
#include "cpu/workers.hpp"

namespace tonnage::transfer {
namespace {

using Axes = std::vector<Axis>;

/// A tile has from one to three times this.
constexpr std::size_t tile_bytes = detail::mib;
constexpr std::size_t max_turners = 16;

std::size_t volume(const Axes& box) {
  return std::accumulate(box.begin(), box.end(), std::size_t{1},
                         [](std::size_t product, const Axis& axis) { return product * axis.size; });
}

Axes reversed(const Axes& box) { return {box.rbegin(), box.rend()}; }

/// Lengthens the runs at the tile's two ends in turn. Its lengths are the sizes that are wanted.
Axes choose_tile(const Axes& wanted, std::size_t elements) {
  Axes tile;
  for (const Axis& axis : wanted) {
    tile.push_back({axis.size, 0, 1});
  }
  for (std::size_t turn = 0; volume(tile) < std::min(elements, volume(wanted)); ++turn) {
    std::size_t goal = std::size_t{2} << (turn / 2);
    for (std::size_t step = 0; step < tile.size(); ++step) {
      Axis& axis = tile[turn % 2 == 0 ? step : tile.size() - 1 - step];
      axis.size = std::max(axis.size, std::min(axis.length, goal));
      goal /= axis.length;
    }
  }
  return tile;
}

/// Calls `visit(first, at, size)` for each contiguous run of a box in an array whose first axis is
/// the fastest. `first` is the run's place in the array, and `at` its place in the box.
template <class Visit>
void for_each_run(const Axes& box, const Visit& visit) {
  std::size_t size = 1;
  for (const Axis& axis : box) {
    size *= axis.size;
    if (axis.size != axis.length) {
      break;
    }
  }
  for (std::size_t at = 0, end = volume(box); at < end; at += size) {
    std::size_t first = 0;
    std::size_t stride = 1;
    std::size_t rest = at;
    for (const Axis& axis : box) {
      first += (axis.begin + rest % axis.size) * stride;
      rest /= axis.size;
      stride *= axis.length;
    }
    visit(first, at, size);
  }
}

/// From column-major `in` to row-major `out`.
template <std::size_t Size>
void turn(std::byte* out, const std::byte* in, const Axes& box) {
  std::vector<std::pair<std::size_t, std::size_t>> loops;  // Counts and strides, innermost first.
  std::size_t stride = Size * volume(box);
  for (const Axis& axis : reversed(box)) {
    stride /= axis.size;
    if (axis.size > 1 || stride == Size) {
      loops.emplace_back(axis.size, stride);
    }
  }
  std::vector<std::size_t> index(loops.size());
  const auto [count, step] = loops.front();
  for (std::size_t from = 0, level = 0; level < loops.size();) {
    for (std::size_t element = 0; element < count; ++element, out += Size) {
      std::memcpy(out, in + from + element * step, Size);
    }
    for (level = 1; level < loops.size(); ++level) {
      from += loops[level].second;
      if (++index[level] < loops[level].first) {
        break;
      }
      from -= std::exchange(index[level], 0) * loops[level].second;
    }
  }
}

}  // namespace

void transpose(const Source& src, const Axes& axes,
               const std::function<void(std::span<const Run>)>& take, Meter& meter) {
  constexpr std::array turns{turn<1>, turn<2>, turn<4>, turn<8>, turn<16>};
  const std::size_t element = element_size(src.dtype());
  const Axes tile = choose_tile(axes, tile_bytes / element);
  std::size_t tile_count = 1;
  for (const Axis& axis : tile) {
    tile_count *= detail::divide_up(axis.length, axis.size);
  }
  cpu::parallel_for(tile_count, max_turners, [&](std::size_t index) {
    Axes in_result;
    Axes in_src;
    for (std::size_t axis = 0; axis < tile.size(); ++axis) {  // In the order of `src`.
      const auto [length, origin, size] = tile[axis];
      const std::size_t count = detail::divide_up(length, size);
      const std::size_t begin = index % count * size;
      index /= count;
      in_result.push_back({length, begin, std::min(size, length - begin)});
      in_src.push_back({axes[axis].length, axes[axis].begin + begin, in_result.back().size});
    }
    const std::size_t bytes = volume(in_src) * element;
    const auto buffer = detail::scratch(2 * bytes);
    std::byte* const turned = buffer.get() + bytes;
    for_each_run(in_src, [&](std::size_t first, std::size_t at, std::size_t size) {
      src.read(Span(buffer.get() + at * element, size, src.dtype()), first, cpu::Stores::cached);
    });
    turns.at(std::countr_zero(element))(turned, buffer.get(), in_src);
    std::vector<Run> runs;
    for_each_run(reversed(in_result), [&](std::size_t first, std::size_t at, std::size_t size) {
      runs.push_back({first, Span(turned + at * element, size, src.dtype())});
    });
    take(runs);
    meter.add(bytes);
  });
}

}  // namespace tonnage::transfer
