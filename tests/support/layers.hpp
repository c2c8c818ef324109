// A model for a Residency, whose every weight is all one byte, so that a GPU can check it in place.
#pragma once

#include <tonnage/residency.hpp>

#include "support/files.hpp"

namespace tonnage::test {

/// Each byte of weight n is n + 1.
inline Checkpoint write_layers(const TemporaryFolder& folder, std::size_t count,
                               std::size_t bytes) {
  std::vector<Tensor> tensors;
  for (std::size_t at = 0; at < count; ++at) {
    tensors.push_back({std::to_string(100 + at), "U8", {bytes}, Bytes(bytes, std::byte(at + 1))});
  }
  return Checkpoint(folder.write("layers.safetensors", safetensors_of(tensors)));
}

/// Gives `use` the weight's array, between `acquire` and `release`.
template <class Use>
void with_weight(Residency& residency, std::size_t weight, const Stream& stream, const Use& use) {
  use(residency.acquire(weight, stream));
  residency.release(weight, stream);
}

}  // namespace tonnage::test
