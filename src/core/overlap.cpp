#include "core/overlap.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <numeric>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>
#include <vector>

#include "core/footprint.hpp"

namespace tonnage::detail {
namespace {

/// One side of a move, over a range of addresses or of their remainders.
struct Interval {
  std::uintptr_t begin;
  std::uintptr_t end;
  std::size_t side;  // Twice the move's index, and one more for its source.

  bool is_source() const { return side % 2 != 0; }
};

/// Deals the intervals into buckets first, which leaves few to compare. A plain sort of scattered
/// blocks takes longer than all the rest of a batch's planning.
void sort_by_begin(std::span<Interval> intervals) {
  const auto is_lower = [](const Interval& a, const Interval& b) { return a.begin < b.begin; };
  if (intervals.size() <= 64) {
    std::sort(intervals.begin(), intervals.end(), is_lower);
    return;
  }
  const auto [least, most] = std::minmax_element(intervals.begin(), intervals.end(), is_lower);
  const std::uintptr_t lowest = least->begin;
  const std::uintptr_t range = most->begin - lowest;
  if (range == 0) {
    return;
  }
  const auto shift = std::bit_width(range / (2 * intervals.size()));
  const auto bucket = [&](const Interval& each) { return (each.begin - lowest) >> shift; };
  std::vector<std::size_t> ends((range >> shift) + 1);
  for (const Interval& each : intervals) {
    ++ends[bucket(each)];
  }
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), std::size_t{0});
  for (const Interval& each : std::vector(intervals.begin(), intervals.end())) {
    intervals[ends[bucket(each)]++] = each;
  }
  for (std::size_t first = 0; const std::size_t end : ends) {
    if (end - first > 1) {
      sort_by_begin(intervals.subspan(first, end - first));
    }
    first = end;
  }
}

/// Calls `visit` with each run of sorted intervals that chain together.
template <class Visit>
void for_each_cluster(std::span<Interval> sorted, const Visit& visit) {
  for (std::size_t first = 0, next = 0; first < sorted.size(); first = next) {
    std::uintptr_t end = sorted[first].end;
    for (++next; next < sorted.size() && sorted[next].begin < end; ++next) {
      end = std::max(end, sorted[next].end);
    }
    visit(sorted.subspan(first, next - first));
  }
}

/// Splits the sides of a batch into ever smaller groups that can't meet each other, and compares
/// pairs only within groups that won't split.
class OverlapSearch {
 public:
  OverlapSearch(std::span<const Move> moves, std::string_view what) : moves_(moves), what_(what) {}

  Interval interval_of(std::size_t side) const {
    const auto [begin, end] = bounds_of(moves_[side / 2], side % 2 == 0 ? Role::dst : Role::src);
    return {begin, end, side};
  }

  /// The intervals are of addresses.
  void search(std::span<Interval> sides) const {
    sort_by_begin(sides);
    for_each_cluster(sides, [&](std::span<Interval> cluster) {
      constexpr std::size_t few = 8;
      if (cluster.size() > 1 &&
          !std::all_of(cluster.begin(), cluster.end(), std::mem_fn(&Interval::is_source)) &&
          (cluster.size() <= few || !search_by_remainders(cluster))) {
        compare(cluster);
      }
    });
  }

 private:
  Footprint footprint_of(const Interval& each) const {
    return {moves_[each.side / 2], each.is_source() ? Role::src : Role::dst};
  }

  /// Sides that interleave, as blocks of columns do, differ in their addresses' remainders by the
  /// stride that they share. False if no stride tells these apart.
  bool search_by_remainders(std::span<Interval> cluster) const {
    std::vector<Footprint> footprints;
    std::vector<std::size_t> strides;
    constexpr std::size_t most_strides = 8;
    for (const Interval& each : cluster) {
      for (const Axis& axis : footprints.emplace_back(footprint_of(each)).axes()) {
        const auto stride = static_cast<std::size_t>(axis.stride);
        if (strides.size() < most_strides &&
            std::count(strides.begin(), strides.end(), stride) == 0) {
          strides.push_back(stride);
        }
      }
    }
    for (const std::size_t stride : strides) {
      std::vector<Interval> folded;
      for (std::size_t at = 0; at < cluster.size(); ++at) {
        const std::uintptr_t begin = (cluster[at].begin - cluster[0].begin) % stride;
        folded.push_back({begin, begin + footprints[at].reach_modulo(stride), cluster[at].side});
      }
      const std::vector<std::vector<Interval>> groups = groups_on_circle(folded, stride);
      if (groups.size() > 1) {
        for (std::vector<Interval> group : groups) {
          for (Interval& each : group) {
            each = interval_of(each.side);
          }
          search(group);
        }
        return true;
      }
    }
    return false;
  }

  /// Intervals that pass the circle's end join those at its start.
  static std::vector<std::vector<Interval>> groups_on_circle(std::span<Interval> intervals,
                                                             std::size_t circle) {
    std::uintptr_t wrapped_end = 0;
    for (const Interval& each : intervals) {
      wrapped_end = std::max(wrapped_end, each.end - std::min(each.end, circle));
    }
    sort_by_begin(intervals);
    std::vector<std::vector<Interval>> groups;
    std::vector<Interval> at_start;
    for_each_cluster(intervals, [&](std::span<Interval> cluster) {
      std::vector<Interval>& group =
          cluster[0].begin < wrapped_end ? at_start : groups.emplace_back();
      group.insert(group.end(), cluster.begin(), cluster.end());
    });
    if (!groups.empty()) {
      groups.back().insert(groups.back().end(), at_start.begin(), at_start.end());
    }
    return groups;
  }

  void compare(std::span<const Interval> sorted) const {
    // The destinations and the sources that began earlier. Many sources may share their memory, so
    // they are never compared with each other.
    std::array<std::vector<Interval>, 2> open;
    for (const Interval& next : sorted) {
      for (std::size_t role = 0; role < (next.is_source() ? 1U : 2U); ++role) {
        std::erase_if(open.at(role),
                      [&](const Interval& other) { return other.end <= next.begin; });
        for (const Interval& other : open.at(role)) {
          role == 0 ? refuse_if_they_meet(other, next) : refuse_if_they_meet(next, other);
        }
      }
      open.at(next.side % 2).push_back(next);
    }
  }

  void refuse_if_they_meet(const Interval& written, const Interval& touched) const {
    const std::size_t writer = moves_[written.side / 2].number;
    const std::size_t other = moves_[touched.side / 2].number;
    if (writer != other && footprint_of(written).meets(footprint_of(touched))) {
      throw ValueError(fmt::format("the destination of {} {} overlaps the {} of {} {}", what_,
                                   writer, touched.is_source() ? "source" : "destination", what_,
                                   other));
    }
  }

  std::span<const Move> moves_;
  std::string_view what_;
};

/// The elements as the sources of moves, one for each box of them.
std::vector<Move> boxes_of(const Elements& elements) {
  std::vector<Move> boxes;
  pair_up(elements, elements, {}, boxes);
  return boxes;
}

/// They may include bytes of a span's first and last rows that it lacks.
ByteRange bounds_of(const Elements& elements) {
  ByteRange bounds{elements.side.start, elements.side.start + element_size(elements.side.dtype)};
  for (const Axis& axis : elements.layout) {
    std::uintptr_t& edge = axis.stride < 0 ? bounds.begin : bounds.end;
    edge = stepped(edge, axis.length - 1, axis.stride);
  }
  return bounds;
}

}  // namespace

ByteRange bounds_of(const Move& move, Role role) {
  const Side& side = role == Role::dst ? move.dst : move.src;
  ByteRange bounds{side.start, side.start + element_size(side.dtype)};
  for (const MoveAxis& axis : move.axes) {
    const std::ptrdiff_t stride = role == Role::dst ? axis.dst_stride : axis.src_stride;
    std::uintptr_t& edge = stride < 0 ? bounds.begin : bounds.end;
    edge = stepped(edge, axis.length - 1, stride);
  }
  return bounds;
}

void add_parts_within(Move move, Role role, ByteRange range, std::vector<Move>& parts) {
  const ByteRange all = bounds_of(move, role);
  if (all.end <= range.begin || all.begin >= range.end) {
    return;
  }
  if (all.begin >= range.begin && all.end <= range.end) {
    parts.emplace_back(std::move(move)).normalise();
    return;
  }
  const auto stride_of = [role](const MoveAxis& axis) {
    return axis.length == 1 ? 0 : role == Role::dst ? axis.dst_stride : axis.src_stride;
  };
  const auto slowest = std::ranges::max_element(move.axes, {}, stride_of);
  const auto [length, dst_stride, src_stride] = *slowest;
  const std::uintptr_t dst_start = move.dst.start;
  const std::uintptr_t src_start = move.src.start;
  const auto stride = static_cast<std::uint64_t>(stride_of(*slowest));
  const std::uint64_t first_end = all.end - (length - 1) * stride;
  // The number of indices on that axis at which a point, which moves with them, is below a bound.
  const auto below = [&, length = length](std::uint64_t point, std::uint64_t bound) {
    return point >= bound ? 0 : std::min(length, divide_up(bound - point, stride));
  };
  const std::size_t end = below(all.begin, range.end);
  const std::size_t first_inside = below(all.begin, range.begin);
  const std::size_t end_inside = below(first_end, range.end + 1);
  for (std::size_t at = below(first_end, range.begin + 1); at < end; at += slowest->length) {
    slowest->length = at == first_inside && at < end_inside ? end_inside - at : 1;
    move.dst.start = stepped(dst_start, at, dst_stride);
    move.src.start = stepped(src_start, at, src_stride);
    add_parts_within(move, role, range, parts);
  }
}

bool overlap(const Elements& a, const Elements& b) {
  if (a.size == 0 || b.size == 0 || a.side.file != 0 || b.side.file != 0) {
    return false;
  }
  const ByteRange of_a = bounds_of(a);
  const ByteRange of_b = bounds_of(b);
  if (of_a.end <= of_b.begin || of_b.end <= of_a.begin) {
    return false;
  }
  const std::vector<Move> in_b = boxes_of(b);
  const std::vector<Move> in_a = boxes_of(a);
  return std::any_of(in_a.begin(), in_a.end(), [&](const Move& one) {
    return std::any_of(in_b.begin(), in_b.end(), [&](const Move& other) {
      return Footprint(one, Role::src).meets(Footprint(other, Role::src));
    });
  });
}

// It errs on the safe side: axes that interleave without meeting count too.
bool repeats_elements(const Elements& elements) {
  Layout axes = elements.layout.collapsed();
  std::sort(axes.begin(), axes.end(),
            [](Axis a, Axis b) { return std::abs(a.stride) < std::abs(b.stride); });
  std::ptrdiff_t covered = elements.side.element_bytes();
  for (const Axis& axis : axes) {
    if (elements.size != 0 && std::abs(axis.stride) < covered) {
      return true;
    }
    covered += static_cast<std::ptrdiff_t>(axis.length - 1) * std::abs(axis.stride);
  }
  return false;
}

void refuse_overlaps(std::span<const Move> moves, std::string_view what) {
  if (moves.empty() || moves.front().number == moves.back().number) {
    return;
  }
  const OverlapSearch search(moves, what);
  std::vector<Interval> sides;
  sides.reserve(moves.size());
  ByteRange written{UINTPTR_MAX, 0};
  for (std::size_t index = 0; index < moves.size(); ++index) {
    const Interval& dst = sides.emplace_back(search.interval_of(2 * index));
    written = {std::min(written.begin, dst.begin), std::max(written.end, dst.end)};
  }
  for (std::size_t index = 0; index < moves.size(); ++index) {
    if (const Interval src = search.interval_of(2 * index + 1);
        moves[index].src.file == 0 && src.begin < written.end && src.end > written.begin) {
      sides.push_back(src);
    }
  }
  search.search(sides);
}

}  // namespace tonnage::detail
