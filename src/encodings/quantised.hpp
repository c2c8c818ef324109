// A quantised weight, as the source of a move.
//
// Every scheme is a matrix of numbers, whose codes, scales and zero points lie in **planes**. A
// plane is a grid of cells, and each cell serves a box of the numbers: a GGUF block serves 1 x 256
// of them, and a scale of block fp8 serves 128 x 128. So any box of the matrix needs a box of each
// plane, and is a smaller weight of the same kind. That is how a slice or a tile reads only its
// own.
//
// To the planner, a weight is a row-major tensor, and each move from it is cut into boxes
// (core/boxes.hpp). A stack of experts is one tall matrix, unless its cells start anew with each
// expert.
#pragma once

#include <array>
#include <cstdint>
#include <tonnage/encoding.hpp>
#include <vector>

#include "core/elements.hpp"
#include "core/move.hpp"

namespace tonnage::detail {

/// How a weight's codes are packed, and what they stand for. Kernels take it as a template
/// argument. The named codecs have their scales in other planes, and `codecs.hpp` defines them.
enum class Codec : std::uint8_t {
  // A byte for each number.
  e4m3,
  e5m2,
  int8,
  uint8,
  gptq8,  // As uint8, in cells of four, and with zero points as `stored_zeros` says.
  // Four bits for each number.
  e2m1,
  uint4,
  awq,     // As uint4, in another order, and with a scale for each column.
  table4,  // The high four bits come first, and pick an entry of `table`, or else of E2M1.
  /// From here on, `table.hpp` numbers the codecs of its rows. Their blocks hold their own scales.
  first_block,
};

enum class ScaleType : std::uint8_t { float32, float16, bfloat16, e4m3, e8m0, nested };

/// What GPTQ's writers did to a word of zero points before they stored it.
enum class StoredZeros : std::uint8_t {
  unchanged,
  each_less_one,   // 0 became 15, or in a byte 255.
  word_less_ones,  // A word of ones was subtracted, so 0 borrowed from its neighbour.
};

// cuBLAS keeps scales of one byte in tiles, each for this many rows and groups of columns.
inline constexpr std::uint32_t scale_tile_rows = 128;
inline constexpr std::uint32_t scale_tile_groups = 4;

struct Plane {
  /// A cell that serves this many serves all.
  static constexpr std::uint32_t all = 1U << 31;

  /// The first cell's address, or its offset in the file.
  std::uintptr_t start = 0;
  // From cell to cell, in bytes.
  std::size_t row_stride = 0;
  std::size_t column_stride = 0;
  /// The bytes from one matrix's first cell to the next one's, if the weight has `matrix_rows`.
  std::size_t matrix_stride = 0;
  /// As in Side.
  std::uint32_t file = 0;
  /// 0 if the weight has no such plane.
  std::uint32_t cell_bytes = 0;
  // The numbers that a cell serves.
  std::uint32_t cell_rows = all;
  std::uint32_t cell_columns = all;
  // Where the weight's first number lies among those of the first cell.
  std::uint32_t first_row = 0;
  std::uint32_t first_column = 0;
  /// If not 0, each row has this many cells, and the weight's `groups` picks one for each column.
  std::uint32_t group_count = 0;

  /// Whether a column's cells lie together, and not a row's.
  bool lies_by_columns() const { return row_stride != 0 && row_stride < column_stride; }

  /// The cells that serve a weight of that size.
  std::size_t rows_for(std::size_t rows) const;
  std::size_t columns_for(std::size_t columns) const;
  std::size_t bytes_for(std::size_t rows, std::size_t columns) const {
    return rows_for(rows) * columns_for(columns) * cell_bytes;
  }
};

/// A number is `(code - zero) * scale * last_factor`, in float32. One of GGUF's codecs gives its
/// own number, which `second_scales` multiplies.
struct Quantised {
  std::size_t rows = 0;
  std::size_t columns = 0;
  /// If not 0, the weight is a stack of matrices of this many rows, each with cells of its own.
  std::size_t matrix_rows = 0;
  Codec codec{};
  ScaleType scale_type{};
  StoredZeros stored_zeros{};
  /// Whether each cell of `scales` is one of cuBLAS's tiles.
  bool has_tiled_scales = false;
  /// Whether the scale is divided by `second_scales`, and not multiplied.
  bool divides = false;
  /// Whether E2M1's negative zero keeps its sign. It does for all decoders but ModelOpt's.
  bool has_negative_zero = true;
  /// The zero point, if there are no `zeros`. For int8 it adds to theirs.
  float zero = 0;
  /// A nested scale is `scale_table[scale] * second_scale + nested_offset`.
  float nested_offset = 0;
  /// Only int8 has one.
  float last_factor = 1;

  Plane codes{};
  Plane scales{};
  Plane second_scales{};
  /// Signed bytes beside int8. Otherwise words, packed as the plane's cell lies.
  Plane zeros{};
  /// An int32 for each column.
  Plane groups{};
  // Each is one cell of float32: 16 of them, and 256.
  Plane table{};
  Plane scale_table{};

  static constexpr std::array planes{
      &Quantised::codes,  &Quantised::scales, &Quantised::second_scales, &Quantised::zeros,
      &Quantised::groups, &Quantised::table,  &Quantised::scale_table};

  /// Columns are decoded in whole multiples of this.
  std::size_t granule() const;
  /// The bytes in the planes.
  std::size_t stored_bytes() const;
};

/// Rows of GGUF's blocks, which lie without gaps from `start` on. The encoding has a codec.
Quantised weight_of_blocks(const Encoding& encoding, const Shape& numbers, const Side& start);

/// Gives each of `matrices` its own cells in every plane. `second_scales` has one cell for each, if
/// `each_has_second_scale`.
void separate_matrices(Quantised& weight, std::size_t matrices, bool each_has_second_scale);

/// The side of the weight's first number. `dtype` only sets how many bytes the weight's numbers
/// count as.
Side side_of(const Quantised& weight, DType dtype, Device device);

/// Appends moves of neighbouring rows and columns of one matrix, in place of any move from a
/// weight. A move from a joined tensor becomes such boxes, and plain moves from its other pieces.
void cut_into_boxes(const Move& move, std::vector<Move>& boxes);

/// A box of a weight, and where its numbers go.
struct Decoding {
  /// The move is one box of one matrix, as those of `cut_into_boxes` and their tiles are.
  explicit Decoding(const Move& move);

  std::size_t rows() const { return weight.rows; }
  std::size_t size() const { return rows() * columns; }
  /// Whether the destination's rows are the weight's columns.
  bool turns() const;

  /// A smaller box, of that many rows and columns.
  Decoding part(std::size_t row, std::size_t rows, std::size_t column, std::size_t count) const;
  /// Calls `visit` with parts of about `numbers` that cover it, as wide as `least_rows` lets them
  /// be.
  template <class Visit>
  void for_each_part(std::size_t numbers, std::size_t least_rows, const Visit& visit) const {
    const auto [height, width] = extent_of_part(numbers, least_rows);
    for (std::size_t row = 0; row < rows(); row += height) {
      for (std::size_t column = 0; column < columns; column += width) {
        visit(part(row, std::min(height, rows() - row), column, std::min(width, columns - column)));
      }
    }
  }

  /// Cut to the box, with whole granules.
  Quantised weight;
  /// The box is `columns` of the weight's, from this one.
  std::size_t first_column = 0;
  std::size_t columns = 0;
  Side dst;
  // In bytes, for a step along the weight's axes.
  std::ptrdiff_t row_stride = 0;
  std::ptrdiff_t column_stride = 0;
  ConversionLosses* losses;

 private:
  std::pair<std::size_t, std::size_t> extent_of_part(std::size_t numbers,
                                                     std::size_t least_rows) const;
};

/// The dtypes that a GPU decodes to. The host decodes to any.
constexpr bool gpu_decodes_to(DType dtype) {
  return dtype == DType::float32 || dtype == DType::float16 || dtype == DType::bfloat16;
}

}  // namespace tonnage::detail
