// Made-up weights, for the benchmark and the demo.
#pragma once

#include <filesystem>
#include <tonnage/storage.hpp>

namespace tonnage::cli {

/// Pageable float32 values, spread over [-1, 1), the same in every run.
Storage random_weights(std::size_t size);

/// Writes `weights` as a safetensors file whose tensors have a transformer's mix of sizes.
/// Their names sort in file order.
void write_synthetic_checkpoint(const std::filesystem::path& path, const Storage& weights);

}  // namespace tonnage::cli
