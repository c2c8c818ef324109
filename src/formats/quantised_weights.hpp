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

/// The weights in the order of their tensors. It marks as used what only serves the quantisation,
/// as codes and scales do, and passes over tensors in an encoding of GGUF's that has no codec.
/// Throws a FormatError, which doesn't name the file, if any weight can't be decoded.
std::vector<FoundWeight> find_weights(WeightParts& parts, const Scheme& scheme);

}  // namespace tonnage::formats
