#include "encodings/packing.hpp"

#include <utility>

namespace tonnage::detail {

bool Packing::is_row_major() const {
  if (turn || parts.size() != 1) {
    return false;
  }
  const Decoding& part = parts[0];
  return part.columns == part.weight.columns && part.column_stride == 1 &&
         (part.rows() == 1 || std::cmp_equal(part.row_stride, part.columns));
}

Packing packing_of_blocks(const Encoding& encoding, const Shape& shape, DType dtype) {
  const Quantised weight = weight_of_blocks(encoding, shape, {});
  Packing packing{shape, dtype, encoding.name};
  if (const std::size_t size = packing.size(); size != 0) {
    packing.bytes = packing.stored_bytes = weight.stored_bytes();
    packing.parts.emplace_back(
        flat_move({.dtype = DType::uint8}, side_of(weight, DType::uint8, Device::cpu()), size));
  }
  return packing;
}

Decoding placed(Decoding part, std::uintptr_t block, const Side& dst) {
  for (const auto member : Quantised::planes) {
    (part.weight.*member).start += block;
  }
  const std::size_t first = part.dst.start;
  part.dst = dst;
  part.dst.start = stepped(dst.start, first, dst.element_bytes());
  part.row_stride *= dst.element_bytes();
  part.column_stride *= dst.element_bytes();
  return part;
}

}  // namespace tonnage::detail
