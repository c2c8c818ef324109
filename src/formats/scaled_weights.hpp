// Weights whose codes are a row-major matrix, or a stack of them, with a tensor of scales: fp8, fp4
// and integers, as every tool but GPTQ, AWQ and bitsandbytes stores them.
#pragma once

#include <optional>

#include "formats/quantised_weights.hpp"

namespace tonnage::formats {

/// Nothing if the current tensor doesn't hold such a weight's codes.
std::optional<FoundWeight> find_scaled_weight(WeightParts& parts, const Scheme& scheme);

detail::ScaleType scale_type_of(const WeightParts& parts, const TensorInfo& scales);

/// How many of a weight's `length` numbers a cell serves, if a form says `numbers`.
std::uint32_t cell_size(std::size_t numbers, std::size_t length);

/// Lets `groups` pick each column's scale, from `count`. Most often it only repeats the config.
void reorder_groups(WeightParts& parts, detail::Quantised& weight, const TensorInfo& groups,
                    std::size_t count);

}  // namespace tonnage::formats
