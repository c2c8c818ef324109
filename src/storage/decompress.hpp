// Decodes the packed weights that `compress` makes.
#pragma once

#include "storage/dequantize.hpp"

namespace tonnage::detail {

/// `decode_packed` for a lossless packing, once the destination is checked and not empty.
void decompress(const PackedBlock& block, const Elements& dst, const Indices* rows,
                const Stream& stream);

/// One launch, for a lossless packing on a GPU and contiguous bfloat16 there, which is not empty.
/// `rows`, if given, are int64 on that GPU, and in range.
void launch_decompress(const PackedBlock& block, void* dst, const std::optional<Span>& rows,
                       const Stream& stream);

}  // namespace tonnage::detail
