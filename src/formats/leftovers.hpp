// Judges the tensors that no quantised weight has used.
//
// Most are the model's own, and stay. The state of quantised activations goes. Any other tensor
// that lies beside a quantised weight could change its values, and is refused by its name.
#pragma once

#include <span>

#include "formats/quantised_weights.hpp"

namespace tonnage::formats {

/// Marks those that go as used. Throws a FormatError, which doesn't name the file.
void judge_leftovers(WeightParts& parts, const Scheme& scheme,
                     std::span<const FoundWeight> weights);

}  // namespace tonnage::formats
