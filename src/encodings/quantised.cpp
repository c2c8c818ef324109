#include "encodings/quantised.hpp"

#include <algorithm>
#include <cstdlib>
#include <tonnage/interop/sizes.hpp>
#include <utility>

namespace tonnage::detail {
namespace {

void skip_numbers(std::uintptr_t& start, std::uint32_t& first, std::size_t count,
                  std::uint32_t per_cell, std::size_t stride) {
  if (per_cell != Plane::all) {
    start += (first + count) / per_cell * stride;
    first = static_cast<std::uint32_t>((first + count) % per_cell);
  }
}

bool is_axis_of_box(const Move& move, const MoveAxis& axis) {
  const auto numbers =
      static_cast<std::size_t>(std::abs(axis.src_stride / move.src.element_bytes()));
  return axis.length == 1 || numbers == 1 || numbers == move.src.quantised->pitch();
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

Layout layout_in(const Quantised& weight, const Shape& shape) {
  Shape padded = shape;
  padded.back() = weight.pitch();
  if (weight.matrix_rows != 0) {
    ++padded[shape.size() - 2];
  }
  Layout layout = Layout::row_major(padded);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    layout[axis].length = shape[axis];
  }
  return layout;
}

Side side_of(const Quantised& weight, DType dtype, Device device) {
  return {.quantised = &weight, .device = device, .file = Side::in_tensor, .dtype = dtype};
}

// What is left of a gather, or of a slice on a middle axis, is a box for each index.
void cut_into_boxes(const Move& move, std::vector<Move>& boxes) {
  const MoveAxis* const odd =
      move.is_indexed()
          ? move.axes.begin()
          : std::find_if_not(move.axes.begin(), move.axes.end(),
                             [&](const MoveAxis& axis) { return is_axis_of_box(move, axis); });
  if (odd == move.axes.end()) {
    boxes.push_back(move);
    return;
  }
  for (std::size_t index = 0; index < odd->length; ++index) {
    Move one = move;
    one.axes[static_cast<std::size_t>(odd - move.axes.begin())].length = 1;
    for (const auto& [side, stride] :
         {std::pair{&one.dst, odd->dst_stride}, {&one.src, odd->src_stride}}) {
      const std::int64_t* const rows = std::exchange(side->rows, nullptr);
      side->start = stepped(
          side->start, rows != nullptr ? static_cast<std::size_t>(rows[index]) : index, stride);
    }
    one.normalise();
    cut_into_boxes(one, boxes);
  }
}

Decoding::Decoding(const Move& move)
    : weight(*move.src.quantised), columns(weight.columns), dst(move.dst), losses(move.losses) {
  std::uintptr_t start = move.src.start;
  MoveAxis down{1, 0, 0};
  MoveAxis across{1, dst.element_bytes(), 0};
  for (MoveAxis axis : move.axes) {
    if (axis.src_stride < 0) {
      start = stepped(start, axis.length - 1, axis.src_stride);
      dst.start = stepped(dst.start, axis.length - 1, axis.dst_stride);
      axis = {axis.length, -axis.dst_stride, -axis.src_stride};
    }
    if (axis.length > 1) {
      (axis.src_stride == move.src.element_bytes() ? across : down) = axis;
    }
  }
  const std::size_t first = start / element_size(move.src.dtype);
  std::size_t row = first / weight.pitch();
  if (const std::size_t rows = std::exchange(weight.matrix_rows, 0); rows != 0) {
    for (const auto member : Quantised::planes) {
      (weight.*member).start += row / (rows + 1) * (weight.*member).matrix_stride;
    }
    row %= rows + 1;
  }
  *this = part(row, down.length, first % weight.pitch(), across.length);
  row_stride = down.dst_stride;
  column_stride = across.dst_stride;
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
