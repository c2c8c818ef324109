// The quantization_config that declares the weights that Tonnage quantises.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace tonnage::formats {

/// The side of the blocks of fp8-block.
inline constexpr std::size_t fp8_block_size = 128;

// `ignored` has the names of the modules that are not quantised.

/// vLLM reads `ignored`, and transformers reads `entries` in its place.
std::string fp8_block_config(const std::vector<std::string>& ignored,
                             const std::vector<std::string>& entries);
/// Modules that one of the regular expressions `patterns` matches are ignored too.
std::string fp8_channel_config(std::vector<std::string> ignored,
                               const std::vector<std::string>& patterns);

/// Whether one of those two wrote `json`, in any release.
bool is_own_fp8_config(std::string_view json);

}  // namespace tonnage::formats
