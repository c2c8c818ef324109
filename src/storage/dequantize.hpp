// Decodes a packed weight from wherever a copy of its block lies.
#pragma once

#include <tonnage/stream.hpp>

#include "core/elements.hpp"
#include "core/scratch.hpp"
#include "core/tiles.hpp"
#include "encodings/packing.hpp"

namespace tonnage::detail {

/// A packing, and one copy of its block. Whoever uses it orders the work on that memory.
struct PackedBlock {
  const Packing& packing;
  std::uintptr_t start;
  Device device;
};

/// `dequantize_into`, once its operands are ready. `rows` may be null.
void decode_packed(const PackedBlock& block, const Elements& dst, const Indices* rows,
                   const Stream& stream);

/// The same for contiguous memory on the block's device, with as little work for the host as can
/// be. `rows`, if given, are int64 on that device, and in range.
void decode_in_place(const PackedBlock& block, const Span& dst, const std::optional<Span>& rows,
                     const Stream& stream);

}  // namespace tonnage::detail
