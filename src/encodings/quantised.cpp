#include "encodings/quantised.hpp"

#include <algorithm>
#include <cstdlib>
#include <tonnage/interop/sizes.hpp>
#include <utility>

#include "core/boxes.hpp"
#include "core/joined.hpp"

namespace tonnage::detail {
namespace {

void skip_numbers(std::uintptr_t& start, std::uint32_t& first, std::size_t count,
                  std::uint32_t per_cell, std::size_t stride) {
  if (per_cell != Plane::all) {
    start += (first + count) / per_cell * stride;
    first = static_cast<std::uint32_t>((first + count) % per_cell);
  }
}

/// The lengths of the weight's three axes: its matrices, their rows, and the columns.
Shape axes_of(const Quantised& weight) {
  const std::size_t rows = weight.matrix_rows != 0 ? weight.matrix_rows : weight.rows;
  return {weight.rows / rows, rows, weight.columns};
}

/// A kernel decodes neighbouring rows and columns of one matrix. Any other axis of the box becomes
/// a move for each of its indices.
void append_moves(const Move& whole, const Box& box, std::vector<Move>& moves) {
  for (std::size_t axis = 0; axis < box.axes.size(); ++axis) {
    const BoxAxis& range = box.axes[axis];
    if (range.count > 1 && (axis == 0 || range.step != 1)) {
      for (std::size_t index = 0; index < range.count; ++index) {
        Box part = box;
        part.axes[axis] = {range.begin + index * range.step};
        part.dst.start = stepped(box.dst.start, index, range.dst_stride);
        append_moves(whole, part, moves);
      }
      return;
    }
  }
  const Layout weight = Layout::row_major(axes_of(*whole.src.quantised));
  Move& move = moves.emplace_back(Move{box.dst, whole.src, {}, whole.losses, whole.number});
  move.src.start = 0;
  move.src.rows = nullptr;
  for (std::size_t axis = 0; axis < box.axes.size(); ++axis) {
    const BoxAxis& range = box.axes[axis];
    const std::ptrdiff_t stride = weight[axis].stride * move.src.element_bytes();
    move.src.start = stepped(move.src.start, range.begin, stride);
    if (range.count > 1) {
      move.axes.push_back({range.count, range.dst_stride, stride});
    }
  }
  move.normalise();
}

}  // namespace

std::size_t Plane::rows_for(std::size_t rows) const {
  return cell_rows == all ? 1 : divide_up(first_row + rows, cell_rows);
}

std::size_t Plane::columns_for(std::size_t columns) const {
  return cell_columns == all ? std::max(group_count, 1U)
                             : divide_up(first_column + columns, cell_columns);
}

std::size_t Quantised::granule() const { return std::max(codes.cell_columns, 8U); }

std::size_t Quantised::stored_bytes() const {
  std::size_t bytes = 0;
  for (const auto member : planes) {
    bytes += (this->*member).bytes_for(rows, columns);
  }
  return bytes;
}

Quantised weight_of_blocks(const Encoding& encoding, const Shape& numbers, const Side& start) {
  const std::size_t columns = numbers.back();
  return {.rows = columns == 0 ? 0 : element_count(numbers, DType::uint8).value() / columns,
          .columns = columns,
          .codec = encoding.codec.value(),
          .codes = {.start = start.start,
                    .row_stride = columns / encoding.block_numbers * encoding.block_elements,
                    .column_stride = encoding.block_elements,
                    .file = start.file,
                    .cell_bytes = static_cast<std::uint32_t>(encoding.block_elements),
                    .cell_rows = 1,
                    .cell_columns = static_cast<std::uint32_t>(encoding.block_numbers)}};
}

void separate_matrices(Quantised& weight, std::size_t matrices, bool each_has_second_scale) {
  weight.matrix_rows = weight.rows / matrices;
  for (Plane* const plane : {&weight.codes, &weight.scales, &weight.zeros}) {
    plane->matrix_stride = plane->cell_rows == Plane::all
                               ? 0
                               : plane->rows_for(weight.matrix_rows) * plane->row_stride;
  }
  weight.second_scales.matrix_stride = each_has_second_scale ? sizeof(float) : 0;
}

Side side_of(const Quantised& weight, DType dtype, Device device) {
  return {.quantised = &weight, .device = device, .file = Side::in_tensor, .dtype = dtype};
}

void cut_into_boxes(const Move& move, std::vector<Move>& boxes) {
  if (move.src.joined != nullptr) {
    std::vector<Move> parts;
    move.src.joined->cut(move, parts);
    for (const Move& part : parts) {
      part.src.quantised != nullptr ? cut_into_boxes(part, boxes) : boxes.push_back(part);
    }
    return;
  }
  for_each_box(move, axes_of(*move.src.quantised),
               [&](const Box& box) { append_moves(move, box, boxes); });
}

Decoding::Decoding(const Move& move)
    : weight(*move.src.quantised), columns(weight.columns), losses(move.losses) {
  Box box;
  for_each_box(move, axes_of(weight), [&](const Box& only) { box = only; });
  const BoxAxis& down = box.axes[1];
  const BoxAxis& across = box.axes[2];
  weight.matrix_rows = 0;
  for (const auto member : Quantised::planes) {
    (weight.*member).start += box.axes[0].begin * (weight.*member).matrix_stride;
  }
  dst = box.dst;
  *this = part(down.begin, down.count, across.begin, across.count);
  row_stride = down.dst_stride;
  column_stride = across.count > 1 ? across.dst_stride : dst.element_bytes();
}

bool Decoding::turns() const {
  return rows() > 1 && std::abs(row_stride) < std::abs(column_stride);
}

std::pair<std::size_t, std::size_t> Decoding::extent_of_part(std::size_t numbers,
                                                             std::size_t least_rows) const {
  const std::size_t share = numbers / std::min(least_rows, rows());
  const std::size_t step = std::max<std::size_t>(weight.granule(), 64);
  const std::size_t width = std::min(columns, std::max(step, share - share % step));
  const std::size_t height = numbers / round_up(first_column + width, weight.granule());
  // Round heights keep a transposed destination's runs aligned.
  const std::size_t unit = height >= 64 ? 64 : 1;
  return {height >= rows() ? rows() : std::max<std::size_t>(height - height % unit, 1), width};
}

Decoding Decoding::part(std::size_t row, std::size_t rows, std::size_t column,
                        std::size_t count) const {
  Decoding box = *this;
  box.dst.start = stepped(stepped(dst.start, row, row_stride), column, column_stride);
  box.first_column = (first_column + column) % weight.granule();
  box.columns = count;
  const std::size_t begin = first_column + column - box.first_column;
  box.weight.rows = rows;
  box.weight.columns =
      std::min(round_up(box.first_column + count, weight.granule()), weight.columns - begin);
  for (const auto member : Quantised::planes) {
    Plane& plane = box.weight.*member;
    skip_numbers(plane.start, plane.first_row, row, plane.cell_rows, plane.row_stride);
    skip_numbers(plane.start, plane.first_column, begin, plane.cell_columns, plane.column_stride);
  }
  return box;
}

}  // namespace tonnage::detail
