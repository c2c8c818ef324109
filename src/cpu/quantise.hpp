#pragma once

#include <span>

#include "encodings/quantised.hpp"

namespace tonnage::cpu {

/// Fills the codes and the scales of a weight whose codec is E4M3, on the calling thread. Both
/// planes lie in host memory without gaps, and whole cells fill the weight. `numbers` is row-major,
/// and is overwritten.
///
/// A scale is its cell's largest magnitude over 448, rounded to the type of the scales. A code is
/// the number over that scale, rounded. Returns false if a scale isn't finite.
[[nodiscard]] bool quantise(std::span<float> numbers, const detail::Quantised& weight);

}  // namespace tonnage::cpu
