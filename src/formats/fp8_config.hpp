// The quantization_config that declares the weights that Tonnage quantises.
#pragma once

#include <cstddef>
#include <span>
#include <string>

namespace tonnage::formats {

/// The side of the blocks of fp8-block.
inline constexpr std::size_t fp8_block_size = 128;

/// What transformers and vLLM read for fp8 by blocks or by channels, with the modules left alone
/// that are `ignored` by name, or that one of the regular expressions `patterns` matches.
std::string fp8_config(bool by_blocks, std::span<const std::string> ignored,
                       std::span<const std::string> patterns);

}  // namespace tonnage::formats
