#include "core/overlap.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <tonnage/error.hpp>
#include <vector>

#include "core/sizes.hpp"

namespace tonnage::detail {
namespace {

/// How many of the span's bytes lie below an address.
std::size_t bytes_below(const Span& span, std::uintptr_t limit) {
  if (limit <= address(span.data())) {
    return 0;
  }
  const std::size_t row_bytes = span.row_size() * element_size(span.dtype());
  const std::size_t skipped = row_bytes - span.run(0).nbytes();
  const std::size_t distance = limit - address(span.data()) + skipped;
  const std::size_t bytes =
      distance / span.pitch() * row_bytes + std::min(row_bytes, distance % span.pitch());
  return std::min(span.nbytes(), bytes - skipped);
}

bool first_rows_touch(const Span& span, std::size_t rows, const Span& other) {
  for (std::size_t first = 0; first < span.size() && rows-- != 0;) {
    const Span run = span.run(first);
    if (bytes_below(other, end_address(run)) != bytes_below(other, address(run.data()))) {
      return true;
    }
    first += run.size();
  }
  return false;
}

/// One side of a pair.
struct Side {
  std::uintptr_t begin;
  std::uintptr_t end;
  std::size_t number;  // Twice the pair's, and one more for its source.
};

/// Deals the sides into buckets of addresses first, which leaves few to compare. A plain sort of
/// scattered blocks takes longer than all the rest of a batch's planning.
void sort_by_address(std::span<Side> sides) {
  const auto is_lower = [](const Side& a, const Side& b) { return a.begin < b.begin; };
  if (sides.size() <= 64) {
    std::sort(sides.begin(), sides.end(), is_lower);
    return;
  }
  const auto [least, most] = std::minmax_element(sides.begin(), sides.end(), is_lower);
  const std::uintptr_t lowest = least->begin;
  const std::uintptr_t range = most->begin - lowest;
  if (range == 0) {
    return;
  }
  const auto shift = std::bit_width(range / (2 * sides.size()));
  const auto bucket = [&](const Side& side) { return (side.begin - lowest) >> shift; };
  std::vector<std::size_t> ends((range >> shift) + 1);
  for (const Side& side : sides) {
    ++ends[bucket(side)];
  }
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), std::size_t{0});
  for (const Side& side : std::vector(sides.begin(), sides.end())) {
    sides[ends[bucket(side)]++] = side;
  }
  for (std::size_t first = 0; const std::size_t end : ends) {
    if (end - first > 1) {
      sort_by_address(sides.subspan(first, end - first));
    }
    first = end;
  }
}

/// The destinations, and the sources that lie among them, by address.
std::vector<Side> sides_to_compare(std::span<const SpanPair> pairs) {
  std::vector<Side> sides;
  sides.reserve(pairs.size());
  std::uintptr_t lowest = UINTPTR_MAX;
  std::uintptr_t highest = 0;
  for (std::size_t index = 0; index < pairs.size(); ++index) {
    const Span& dst = pairs[index].dst;
    sides.push_back({address(dst.data()), end_address(dst), 2 * index});
    lowest = std::min(lowest, sides.back().begin);
    highest = std::max(highest, sides.back().end);
  }
  for (std::size_t index = 0; index < pairs.size(); ++index) {
    const Span& src = pairs[index].src;
    if (const Side side{address(src.data()), end_address(src), 2 * index + 1};
        side.begin < highest && side.end > lowest) {
      sides.push_back(side);
    }
  }
  sort_by_address(sides);
  return sides;
}

}  // namespace

std::uintptr_t end_address(const Span& span) {
  return span.is_contiguous() ? address(span.data()) + span.nbytes()
                              : end_address(span.run(span.size() - 1));
}

bool overlap(const Span& a, const Span& b) {
  const bool one_memory =
      a.device() == b.device() || !(a.device().is_cuda() || b.device().is_cuda());
  if (!one_memory || a.size() == 0 || b.size() == 0 || address(a.data()) >= end_address(b) ||
      address(b.data()) >= end_address(a)) {
    return false;
  }
  if (a.pitch() == b.pitch()) {  // Whole rows that meet also meet one row earlier in both.
    return first_rows_touch(a, 2, b) || first_rows_touch(b, 2, a);
  }
  return a.size() / a.row_size() < b.size() / b.row_size() ? first_rows_touch(a, SIZE_MAX, b)
                                                           : first_rows_touch(b, SIZE_MAX, a);
}

void refuse_overlaps(std::span<const SpanPair> pairs, std::string_view what) {
  const auto span_of = [&](const Side& side) -> const Span& {
    return side.number % 2 == 0 ? pairs[side.number / 2].dst : pairs[side.number / 2].src;
  };
  // The destinations and the sources that began earlier. Many sources may share their memory, so
  // they are never compared with each other.
  std::array<std::vector<Side>, 2> open;
  for (const Side& side : sides_to_compare(pairs)) {
    for (std::size_t role = 0; role + side.number % 2 < 2; ++role) {
      std::erase_if(open.at(role), [&](const Side& other) { return other.end <= side.begin; });
      for (const Side& other : open.at(role)) {
        if (other.number / 2 != side.number / 2 && overlap(span_of(other), span_of(side))) {
          const std::size_t written = role == 0 ? other.number : side.number;
          const std::size_t touched = role == 0 ? side.number : other.number;
          throw ValueError(fmt::format("the destination of {} {} overlaps the {} of {} {}", what,
                                       written / 2, touched % 2 == 0 ? "destination" : "source",
                                       what, touched / 2));
        }
      }
    }
    open.at(side.number % 2).push_back(side);
  }
}

}  // namespace tonnage::detail
