#include "transfer/batch.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <numeric>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>
#include <unordered_set>
#include <utility>

#include "core/overlap.hpp"
#include "core/shapes.hpp"
#include "encodings/quantised.hpp"
#include "os/workers.hpp"

namespace tonnage::transfer {
namespace {

void check_destination(const Elements& dst, const Elements& src) {
  detail::check_encodings(*dst.encoding, *src.encoding);
  if (!dst.is_writable) {
    throw ValueError("can't write to read-only memory");
  }
  if (detail::repeats_elements(dst)) {
    throw ValueError(
        "can't write to an array whose strides repeat elements, as a broadcast one's do; write "
        "to a contiguous copy of it");
  }
}

void check_sizes(const Elements& dst, const Elements& src) {
  if (dst.has_shape && src.has_shape && dst.layout.rank() > 1 && src.layout.rank() > 1 &&
      !std::ranges::equal(dst.layout, src.layout, {}, &Axis::length, &Axis::length)) {
    detail::check_shapes(dst.layout.shape(), src.layout.shape());
  }
  if (dst.size != src.size) {
    detail::refuse_sizes(dst.size, src.size);
  }
}

bool ascends(const Elements& elements) {
  const Layout axes = elements.layout.collapsed();
  return !detail::repeats_elements(elements) &&
         std::is_sorted(axes.begin(), axes.end(),
                        [](Axis a, Axis b) { return a.stride > b.stride; }) &&
         (axes.rank() == 0 || axes[axes.rank() - 1].stride > 0);
}

/// The first row of some elements, and the bytes from one row to the next.
struct Rows {
  Elements first;
  std::ptrdiff_t stride;
};

Rows rows_of(const Elements& elements, const Layout& layout) {
  Rows rows{elements, layout[0].stride};
  rows.first.layout = Layout(std::span(layout.begin() + 1, layout.end()));
  rows.first.size = rows.first.layout.size();
  return rows;
}

/// The side that isn't indexed has `count` rows, or is flat enough to be cut into as many.
Rows cut_into_rows(const Elements& elements, std::size_t count) {
  if (elements.has_shape && elements.layout.rank() != 0 && elements.layout[0].length == count) {
    return rows_of(elements, elements.layout);
  }
  const Layout fewest = elements.size == 1 ? Layout{{1, 0}} : elements.layout.collapsed();
  if (fewest[0].length % count != 0 || fewest.size() != elements.size) {
    throw ValueError(fmt::format("these elements don't lie in {} evenly spaced rows", count));
  }
  const std::size_t each = fewest[0].length / count;
  Layout cut{{count, static_cast<std::ptrdiff_t>(each) * fewest[0].stride},
             {each, fewest[0].stride}};
  std::for_each(fewest.begin() + 1, fewest.end(), [&](Axis axis) { cut.push_back(axis); });
  return rows_of(elements, cut);
}

void check_indices(std::span<const std::int64_t> rows, std::size_t length) {
  const auto is_bad = [length](std::int64_t row) {
    return row < 0 || std::cmp_greater_equal(row, length);
  };
  constexpr std::size_t step = 65536;
  std::atomic<bool> has_bad = false;
  os::parallel_for(detail::divide_up(rows.size(), step), os::thread_count(), [&](std::size_t part) {
    if (std::ranges::any_of(rows.subspan(part * step, std::min(step, rows.size() - part * step)),
                            is_bad)) {
      has_bad = true;
    }
  });
  if (has_bad) {
    const auto bad = std::find_if(rows.begin(), rows.end(), is_bad);
    throw IndexError(fmt::format("index {}, at position {}, is out of range for {} rows", *bad,
                                 bad - rows.begin(), length));
  }
}

/// Drops each index that comes again later. Returns the positions of those that stay, or nothing
/// if all do.
Indices drop_overwritten(Indices& rows, std::size_t length) {
  const bool are_few = rows.size() < length / 256;
  std::vector<bool> is_written(are_few ? 0 : length);
  std::unordered_set<std::int64_t> written;
  Indices positions;
  for (std::size_t at = rows.size(); at-- > 0;) {
    const auto row = static_cast<std::size_t>(rows[at]);
    if (are_few ? written.insert(rows[at]).second : !is_written[row]) {
      positions.push_back(static_cast<std::int64_t>(at));
    }
    if (!are_few) {
      is_written[row] = true;
    }
  }
  if (positions.size() == rows.size()) {
    return {};
  }
  std::reverse(positions.begin(), positions.end());
  for (std::size_t at = 0; at < positions.size(); ++at) {
    rows[at] = rows[static_cast<std::size_t>(positions[at])];
  }
  rows.resize(positions.size());
  return positions;
}

/// Sorts the indices, and returns the position that each had.
Indices sort_rows(Indices& rows) {
  std::vector<std::pair<std::int64_t, std::int64_t>> pairs(rows.size());
  for (std::size_t at = 0; at < rows.size(); ++at) {
    pairs[at] = {rows[at], at};
  }
  std::ranges::sort(pairs, {}, [](const auto& pair) { return pair.first; });
  Indices positions(rows.size());
  for (std::size_t at = 0; at < rows.size(); ++at) {
    std::tie(rows[at], positions[at]) = pairs[at];
  }
  return positions;
}

}  // namespace

Batch::Batch(std::size_t count, std::string_view what) : what_(what), is_numbered_(count > 1) {
  moves.reserve(count);
}

template <class Step>
void Batch::next_copy(const Step& step) {
  const auto numbered = [&](const Error& error) {
    return is_numbered_ ? fmt::format("{} {}: {}", what_, number_, error.what()) : error.what();
  };
  try {
    step();
  } catch (const ValueError& error) {
    throw ValueError(numbered(error));
  } catch (const TypeError& error) {
    throw TypeError(numbered(error));
  }
  ++number_;
}

void Batch::add(const Span& dst, const Span& src) {
  if (is_simple_pair(dst, src)) {
    moves.emplace_back(detail::flat_move(dst, src)).number = number_++;
  } else {
    add(Elements(dst), Elements(src));
  }
}

void Batch::add(const Elements& dst, const Elements& src, detail::ConversionLosses* losses) {
  next_copy([&] {
    check_sizes(dst, src);
    check_destination(dst, src);
    const std::size_t first_move = moves.size();
    pair_up(dst, src, {.losses = losses, .number = number_}, moves);
    if (detail::overlap(dst, src)) {
      add_shift(dst, src, first_move);
    }
  });
}

void Batch::add_shift(Elements dst, Elements src, std::size_t first_move) {
  if (dst.side.dtype != src.side.dtype) {
    throw ValueError(fmt::format(
        "can't convert {} to {} between ranges that overlap; copy to other memory first",
        name(src.side.dtype), name(dst.side.dtype)));
  }
  if (moves.size() ==
      first_move + 1) {  // Its axes are in the order of the destination's addresses.
    const Move& move = moves.back();
    dst.side = move.dst;
    src.side = move.src;
    dst.first = src.first = 0;
    dst.layout = src.layout = {};
    for (const detail::MoveAxis& axis : move.axes) {
      dst.layout.push_back({axis.length, axis.dst_stride});
      src.layout.push_back({axis.length, axis.src_stride});
    }
  }
  if (!ascends(dst) || !ascends(src)) {
    throw ValueError(
        "can't copy between different layouts of the same memory; copy to other memory first");
  }
  if (dst.side.start == src.side.start && dst.layout == src.layout && dst.first == src.first) {
    dst.size = src.size = 0;
  }
  shifts.push_back({std::move(dst), std::move(src), number_});
}

void Batch::add_rows(const Elements& dst, const Elements& src, Role indexed, Indices rows,
                     detail::ConversionLosses* losses) {
  next_copy([&] {
    const bool gathers = indexed == Role::src;
    const Elements& table = gathers ? src : dst;
    if (table.layout.rank() == 0 || (!table.has_shape && table.layout.rank() > 1)) {
      throw ValueError("only an array with a first axis has rows to index; give a view of it");
    }
    const std::size_t length = table.layout[0].length;
    check_indices(rows, length);
    Elements chosen = table;
    chosen.layout[0].length = rows.size();
    chosen.size = chosen.layout.size();
    gathers ? check_sizes(dst, chosen) : check_sizes(chosen, src);
    check_destination(dst, src);
    if (detail::overlap(dst, src)) {
      throw ValueError("can't move rows between arrays that overlap; copy to other memory first");
    }
    if (chosen.size == 0) {
      return;
    }
    Rows to = gathers ? cut_into_rows(dst, rows.size()) : rows_of(dst, dst.layout);
    Rows from = gathers ? rows_of(src, src.layout) : cut_into_rows(src, rows.size());
    if (Indices positions = gathers ? Indices() : drop_overwritten(rows, length);
        !positions.empty()) {
      from.first.side.rows = indices.emplace_back(std::move(positions)).data();
    }
    // In a file's own order, rows that lie close together are read in one call.
    if (gathers && src.side.file != 0 && src.side.file != detail::Side::in_tensor &&
        !dst.side.device.is_cuda() && !std::ranges::is_sorted(rows)) {
      to.first.side.rows = indices.emplace_back(sort_rows(rows)).data();
    }
    const Move model{
        .axes = {{rows.size(), to.stride, from.stride}}, .losses = losses, .number = number_};
    (gathers ? from : to).first.side.rows = indices.emplace_back(std::move(rows)).data();
    pair_up(to.first, from.first, model, moves);
  });
}

void Batch::finish() {
  if (!moves.empty() && moves.front().dst.file == 0) {
    detail::refuse_overlaps(moves, what_);
  }
  const auto is_from_tensor = [](const Move& move) {
    return move.src.file == detail::Side::in_tensor;
  };
  if (std::ranges::any_of(moves, is_from_tensor)) {
    for (const Move& move : std::exchange(moves, {})) {
      if ((move.src.quantised != nullptr && move.dst.quantised == nullptr) ||
          (move.src.joined != nullptr && move.dst.file == 0)) {
        cut_into_boxes(move, moves);
      } else {
        moves.push_back(move);
      }
    }
  }
  if (!shifts.empty()) {
    std::erase_if(moves, [&](const Move& move) {
      return std::ranges::binary_search(shifts, move.number, {}, &Shift::number);
    });
  }
}

}  // namespace tonnage::transfer
