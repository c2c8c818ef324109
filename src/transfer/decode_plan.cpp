#include "transfer/decode_plan.hpp"

#include <tonnage/interop/sizes.hpp>

#include "encodings/codecs.hpp"

namespace tonnage::transfer {
namespace {

using detail::Plane;
using detail::Quantised;

std::size_t plane_bytes(const Quantised& weight, const Plane& plane) {
  const std::size_t bytes = plane.bytes_for(weight.rows, weight.columns);
  return bytes == 0 ? 0 : detail::round_up(bytes + detail::codecs::overread_bytes, 256);
}

void append_parts(const Decoding& decoding, std::size_t capacity, PlaneOrder order,
                  std::vector<Decoding>& parts) {
  const std::size_t bytes = staged_bytes(decoding);
  if (bytes <= capacity) {
    parts.push_back(decoding);
    return;
  }
  // Rows make the runs long in a file that holds columns together, and in a transposed destination.
  std::size_t least_rows = decoding.turns() ? 256 : 1;
  if (decoding.weight.codes.lies_by_columns()) {
    least_rows = order == PlaneOrder::as_stored ? 32768 : 2048;
  }
  const double share = 0.97 * static_cast<double>(capacity) / static_cast<double>(bytes);
  decoding.for_each_part(static_cast<std::size_t>(share * static_cast<double>(decoding.size())),
                         least_rows,
                         [&](const Decoding& part) { append_parts(part, capacity, order, parts); });
}

}  // namespace

std::size_t staged_bytes(const Decoding& decoding) {
  std::size_t bytes = 0;
  for (const auto member : Quantised::planes) {
    bytes += plane_bytes(decoding.weight, decoding.weight.*member);
  }
  return bytes;
}

std::vector<Decoding> cut_to_fit(const Decoding& decoding, std::size_t capacity, PlaneOrder order) {
  std::vector<Decoding> parts;
  append_parts(decoding, capacity, order, parts);
  return parts;
}

std::vector<detail::Move> stage_planes(Decoding& decoding, std::byte* buffer,
                                       std::uintptr_t address, PlaneOrder order) {
  std::vector<detail::Move> moves;
  std::size_t used = 0;
  for (const auto member : Quantised::planes) {
    Plane& plane = decoding.weight.*member;
    if (plane.cell_bytes == 0) {
      continue;
    }
    const std::size_t rows = plane.rows_for(decoding.weight.rows);
    const std::size_t columns = plane.columns_for(decoding.weight.columns);
    const bool by_columns = order == PlaneOrder::as_stored && plane.lies_by_columns();
    const Plane stored = plane;
    plane.start = address + used;
    plane.file = 0;
    plane.row_stride = (by_columns ? 1 : columns) * plane.cell_bytes;
    plane.column_stride = (by_columns ? rows : 1) * plane.cell_bytes;

    // A cell that is one element can be turned with SIMD.
    const DType dtype = plane.cell_bytes == 4   ? DType::uint32
                        : plane.cell_bytes == 2 ? DType::uint16
                                                : DType::uint8;
    const auto axis = [](std::size_t length, std::size_t dst_stride, std::size_t src_stride) {
      return detail::MoveAxis{length, static_cast<std::ptrdiff_t>(dst_stride),
                              static_cast<std::ptrdiff_t>(src_stride)};
    };
    const std::size_t element = element_size(dtype);
    detail::Move& move = moves.emplace_back(
        detail::Move{detail::Side{.start = detail::address(buffer) + used, .dtype = dtype},
                     {.start = stored.start,
                      .file = stored.file,
                      .dtype = dtype,
                      .shares_gaps = stored.lies_by_columns()},
                     {axis(rows, plane.row_stride, stored.row_stride),
                      axis(columns, plane.column_stride, stored.column_stride),
                      axis(plane.cell_bytes / element, element, element)}});
    move.normalise();
    used += plane_bytes(decoding.weight, plane);
  }
  return moves;
}

std::vector<DecodeChunk> plan_decoding(std::span<const detail::Move> moves, std::size_t capacity) {
  std::vector<DecodeChunk> chunks;
  for (const detail::Move& move : moves) {
    for (const Decoding& part : cut_to_fit(Decoding(move), capacity, PlaneOrder::as_stored)) {
      const std::size_t bytes = staged_bytes(part);
      if (chunks.empty() || chunks.back().staged_bytes + bytes > capacity) {
        chunks.emplace_back();
      }
      chunks.back().parts.push_back(part);
      chunks.back().staged_bytes += bytes;
      chunks.back().source_bytes += part.size() * element_size(move.src.dtype);
    }
  }
  return chunks;
}

}  // namespace tonnage::transfer
