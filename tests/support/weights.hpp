// Files of quantised weights with random codes, and the values that the codecs' rules give them.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "support/files.hpp"

namespace tonnage::test {

struct QuantisedModel {
  std::filesystem::path path;
  /// By the decoded weight's name, row-major.
  std::map<std::string, std::vector<float>> values;
};

/// Block fp8 as "fp8.weight", and MXFP4, which is stored transposed, as "mxfp4". The columns are a
/// multiple of 32.
QuantisedModel write_safetensors_model(const TemporaryFolder& folder, std::size_t rows,
                                       std::size_t columns);

/// GPTQ of 8 bits in groups of 32, as "in_order.weight" and "reordered.weight". The rows and the
/// columns are multiples of 4.
QuantisedModel write_gptq_model(const TemporaryFolder& folder, std::size_t rows,
                                std::size_t columns);

/// bitsandbytes' NF4 as "nf4.weight", which is stored as one long row. Its size is even.
QuantisedModel write_nf4_model(const TemporaryFolder& folder, std::size_t rows,
                               std::size_t columns);

/// A GGUF file whose one tensor, "w", has these blocks. `type` is ggml's number for them.
std::string gguf_of(std::uint32_t type, std::size_t rows, std::size_t columns, const Bytes& blocks);

/// One tensor "w" of Q8_0.
QuantisedModel write_gguf_model(const TemporaryFolder& folder, std::size_t rows,
                                std::size_t columns);

}  // namespace tonnage::test
