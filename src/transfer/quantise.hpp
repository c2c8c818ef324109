// The route `quantise`: from numbers anywhere to the planes of a quantised weight in new files.
#pragma once

#include <tonnage/error.hpp>

#include "transfer/context.hpp"

namespace tonnage::transfer {

/// The error for a weight that no finite scales can hold. Its message goes on from a tensor's name.
struct NotQuantisable : ValueError {
  explicit NotQuantisable(const detail::Quantised* destination)
      : ValueError("has a value that is infinite, NaN or too large to quantise"),
        weight(destination) {}

  const detail::Quantised* weight;
};

/// Each thread reads a tile as float32, quantises it, and writes its part of each plane. It follows
/// no stream.
void quantise(const Stage& stage, const Context& context);

}  // namespace tonnage::transfer
