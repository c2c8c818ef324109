// Finds the quantised weights among a checkpoint's tensors, by the names that each scheme gives a
// weight's parts, and checks that the parts fit together.
//
// A weight is decoded only when all that could change its values is understood: each tensor beside
// it, each marker, and each field of the config. Anything else is refused by its name.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "formats/scheme.hpp"
#include "formats/weight_parts.hpp"

namespace tonnage::formats {

/// A weight as the unquantised model has it.
struct FoundWeight {
  std::string name;
  /// The tensor that holds its codes.
  std::size_t tensor;
  /// In the numbers of `quantised`.
  Layout layout;
  detail::Quantised quantised;

  void transpose() { std::swap(layout[layout.rank() - 2], layout[layout.rank() - 1]); }
};

struct FoundWeights {
  /// In the order of their tensors.
  std::vector<FoundWeight> weights;
  /// For each tensor, whether it only serves the quantisation, as codes and scales do.
  std::vector<bool> is_part;
};

/// Throws a FormatError, which doesn't name the file, if any weight can't be decoded. Tensors in an
/// encoding of GGUF's that has no codec are passed over.
FoundWeights find_weights(const Listing& listing, const Scheme& scheme, const ReadTensor& read);

}  // namespace tonnage::formats
