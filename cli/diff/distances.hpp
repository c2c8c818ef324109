// The SIMD kernel that measures the distances of real numbers, as difference.hpp defines them.
#pragma once

#include <cstddef>

#include "diff/difference.hpp"

namespace tonnage::cli {

/// The kernel's arrays are padded with zeros to a multiple of this many numbers.
inline constexpr std::size_t distance_lanes = 8;

struct Distances {
  std::size_t unequal = 0;
  std::size_t beyond_tolerance = 0;
  double largest = 0;
  /// The largest magnitude on either side, leaving out NaNs.
  double magnitude = 0;
};

/// Replaces each of `a`'s numbers with its distance from `b`'s.
Distances measure_distances(double* a, const double* b, std::size_t size, Tolerance tolerance);

}  // namespace tonnage::cli
