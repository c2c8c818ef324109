#include "core/joined.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>
#include <utility>

namespace tonnage::detail {
namespace {

/// The move of those of the box's elements that the piece holds, or nothing if it holds none.
std::optional<Move> move_from_piece(const Joined::Piece& piece, const Box& box) {
  Move move{box.dst, piece.start, {}};
  for (std::size_t axis = 0; axis < box.axes.size(); ++axis) {
    const BoxAxis& range = box.axes[axis];
    const auto count_before = [&](std::size_t index) {
      return std::min(range.count, divide_up(index - std::min(index, range.begin), range.step));
    };
    const std::size_t first = count_before(piece.corner[axis]);
    const std::size_t count = count_before(piece.corner[axis] + piece.layout[axis].length) - first;
    if (count == 0) {
      return std::nullopt;
    }
    const std::ptrdiff_t stride = piece.layout[axis].stride * piece.start.element_bytes();
    move.dst.start = stepped(move.dst.start, first, range.dst_stride);
    move.src.start =
        stepped(move.src.start, range.begin + first * range.step - piece.corner[axis], stride);
    if (count > 1) {
      move.axes.push_back(
          {count, range.dst_stride, stride * static_cast<std::ptrdiff_t>(range.step)});
    }
  }
  return move;
}

}  // namespace

Joined::Joined(Shape shape, std::vector<Piece> pieces)
    : shape_(std::move(shape)), pieces_(std::move(pieces)) {
  for (const Piece& piece : pieces_) {
    for (std::size_t axis = 0; axis < shape_.size(); ++axis) {
      if (piece.corner[axis] > shape_[axis] ||
          piece.layout[axis].length > shape_[axis] - piece.corner[axis]) {
        throw FormatError(fmt::format("its shape is {}, but a shard has the shape {} at {}", shape_,
                                      piece.layout.shape(), piece.corner));
      }
    }
  }
  std::erase_if(pieces_, [](const Piece& piece) { return piece.layout.size() == 0; });
  extents_.resize(pieces_.size() * shape_.size());
  arrange(0, pieces_.size(), 0);
  check_cover();
}

// The levels take turns among the axes on which their pieces' corners differ.
void Joined::arrange(std::size_t first, std::size_t end, std::size_t axis) {
  if (first == end || shape_.empty()) {
    return;
  }
  const std::size_t rank = shape_.size();
  const std::size_t middle = first + (end - first) / 2;
  const std::span range(&pieces_[first], end - first);
  for (std::size_t at = 0; at < rank; ++at) {
    Extent& extent = extents_[middle * rank + at] = {SIZE_MAX, 0};
    for (const Piece& piece : range) {
      extent = {std::min(extent.begin, piece.corner[at]),
                std::max(extent.end, piece.corner[at] + piece.layout[at].length)};
    }
  }
  const auto corner = [&](const Piece& piece) { return piece.corner[axis % rank]; };
  for (const std::size_t last = axis + rank; axis < last; ++axis) {
    if (corner(*std::ranges::max_element(range, {}, corner)) != corner(range[0]) ||
        corner(*std::ranges::min_element(range, {}, corner)) != corner(range[0])) {
      break;
    }
  }
  std::ranges::nth_element(range, range.begin() + std::ssize(range) / 2, {}, corner);
  arrange(first, middle, axis + 1);
  arrange(middle + 1, end, axis + 1);
}

/// Calls `visit` with each piece in the range that holds some of the box, and the move from it.
template <class Visit>
void Joined::find(const Box& box, std::size_t first, std::size_t end, const Visit& visit) const {
  if (first == end) {
    return;
  }
  const std::size_t middle = first + (end - first) / 2;
  for (std::size_t axis = 0; axis < shape_.size(); ++axis) {
    const Extent& extent = extents_[middle * shape_.size() + axis];
    if (box.axes[axis].last() < extent.begin || box.axes[axis].begin >= extent.end) {
      return;
    }
  }
  find(box, first, middle, visit);
  if (std::optional<Move> move = move_from_piece(pieces_[middle], box)) {
    visit(pieces_[middle], *move);
  }
  find(box, middle + 1, end, visit);
}

void Joined::check_cover() const {
  std::size_t covered = 0;
  for (const Piece& piece : pieces_) {
    Box box;
    for (std::size_t axis = 0; axis < shape_.size(); ++axis) {
      box.axes.push_back({piece.corner[axis], piece.layout[axis].length});
    }
    find(box, 0, pieces_.size(), [&](const Piece& other, const Move& /*move*/) {
      if (&other != &piece) {
        throw FormatError(
            fmt::format("its shards at {} and {} overlap", piece.corner, other.corner));
      }
    });
    covered += piece.layout.size();
  }
  if (const std::size_t size = Layout::row_major(shape_).size(); covered != size) {
    throw FormatError(fmt::format("a shard is missing: it has {} elements, and its shards hold {}",
                                  size, covered));
  }
}

Side Joined::side() const {
  return {.joined = this, .file = Side::in_tensor, .dtype = pieces_.at(0).start.dtype};
}

void Joined::cut(const Move& move, std::vector<Move>& moves) const {
  for_each_box(move, shape_, [&](const Box& box) {
    find(box, 0, pieces_.size(), [&](const Piece& /*piece*/, Move& part) {
      part.losses = move.losses;
      part.number = move.number;
      part.normalise();
      if (part.src.joined != nullptr) {
        part.src.joined->cut(part, moves);
        return;
      }
      part.src.shares_gaps = part.permutes();
      moves.push_back(std::move(part));
    });
  });
}

void Joined::for_each_part(const Elements& elements,
                           const std::function<void(const Elements&)>& visit) const {
  std::vector<Move> whole;
  std::vector<Move> parts;
  pair_up(elements, elements, {}, whole);
  for (const Move& move : whole) {
    cut(move, parts);
  }
  for (const Move& part : parts) {
    visit(source_of(part, *elements.encoding));
  }
}

}  // namespace tonnage::detail
