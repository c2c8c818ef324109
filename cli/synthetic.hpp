// Made-up weights, for the benchmark and the demo.
#pragma once

#include <tonnage/checkpoint.hpp>

namespace tonnage::cli {

/// Pageable float32 values, spread over [-1, 1), the same in every run.
Storage random_weights(std::size_t size);

/// Views of `weights` that have a transformer's mix of sizes. Their names sort as they lie.
std::map<std::string, Array> as_layers(const Storage& weights);

}  // namespace tonnage::cli
