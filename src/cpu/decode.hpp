#pragma once

#include "cpu/convert.hpp"
#include "encodings/quantised.hpp"

namespace tonnage::cpu {

/// Runs on the calling thread, with the planes and the destination in host memory. The numbers are
/// made as float32 in a buffer that stays in the core's cache, and go on from there as any move
/// does. A dense float32 destination gets them directly.
void decode(const detail::Decoding& decoding, Stores stores = Stores::cached);

}  // namespace tonnage::cpu
