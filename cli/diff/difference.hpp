// How far apart two runs of numbers are, whatever their dtypes.
//
// The distance of two numbers is |a - b|, and is never NaN. Two NaNs, two zeros of any sign and two
// infinities of one sign are at distance 0. A NaN or an infinity is infinitely far from all else.
#pragma once

#include <cstddef>
#include <optional>
#include <tonnage/scalar.hpp>
#include <tonnage/span.hpp>
#include <vector>

namespace tonnage::cli {

/// Two numbers agree if their distance is finite, and at most `absolute + relative * max(|a|,
/// |b|)`. Where neither dtype is a float, `relative` doesn't count.
struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

struct Difference {
  struct Largest {
    double distance;
    /// One for each axis. Of several elements at that distance, this is the first.
    std::vector<std::size_t> indices;
    Scalar a;
    Scalar b;
  };

  /// Takes in the difference of other elements. The order of such calls doesn't matter.
  void merge(const Difference& other);

  /// Whether both sides have one dtype and the same bytes.
  bool is_identical = true;
  /// The number of elements whose distance isn't 0.
  std::size_t unequal = 0;
  std::size_t beyond_tolerance = 0;
  /// Nothing if all distances are 0.
  std::optional<Largest> largest{};
};

/// `a` and `b` are contiguous, on the host, and of one size, and count as one axis. Runs on the
/// calling thread.
Difference difference_of(const Span& a, const Span& b, Tolerance tolerance);

}  // namespace tonnage::cli
