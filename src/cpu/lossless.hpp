// The host's codec for lossless bfloat16, which is the reference for the GPU's. Each call shares
// its work among the worker threads.
#pragma once

#include "encodings/lossless.hpp"

namespace tonnage::cpu {

/// Fills in the source's headers, and returns the words that all blocks' escapes take.
std::uint64_t measure_lossless(const detail::lossless::Source& source);

/// Encodes a measured source. `dst` has room for its `encoded_bytes`.
void encode_lossless(const detail::lossless::Source& source, std::uint8_t* dst);

void decode_lossless(const detail::lossless::Expansion& expansion);

}  // namespace tonnage::cpu
