// Checks of what was timed. Each throws if it is wrong.
#pragma once

#include <tonnage/checkpoint.hpp>

namespace tonnage::cli {

/// `actual` must be `source` converted. Elements at both ends and in the middle are checked
/// against the scalar rule.
void verify_samples(const Storage& actual, const Storage& source);

/// Also compares every element with the host's conversion. `source` has no NaN.
void verify(const Storage& actual, const Storage& source);

/// The same for what `as_layers(weights)` has become.
void verify(const std::map<std::string, Array>& layers, const Storage& weights);

}  // namespace tonnage::cli
