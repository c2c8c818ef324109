#include "diff/difference.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <cstdint>
#include <cstring>
#include <limits>
#include <tonnage/copy.hpp>
#include <tonnage/interop/dtype_traits.hpp>
#include <tonnage/interop/sizes.hpp>
#include <vector>

#include "diff/distances.hpp"

namespace tonnage::cli {
namespace {

/// A block is widened at a time, and stays in the core's cache.
constexpr std::size_t block_size = 2048;
using Block = std::array<double, block_size>;

/// Holds a value of any dtype exactly.
using ExactNumber = std::complex<long double>;
static_assert(std::numeric_limits<long double>::digits >= 64);

template <class T>
std::vector<ExactNumber> exact_by_way_of(const Span& numbers) {
  std::vector<T> wide(numbers.size());
  copy(Span(wide.data(), wide.size()), numbers);
  return std::vector<ExactNumber>(wide.begin(), wide.end());
}

std::vector<ExactNumber> exact_numbers(const Span& numbers) {
  switch (numbers.dtype()) {
    case DType::int64:
      return exact_by_way_of<std::int64_t>(numbers);
    case DType::uint64:
      return exact_by_way_of<std::uint64_t>(numbers);
    default:
      return exact_by_way_of<std::complex<double>>(numbers);
  }
}

long double distance_of_parts(long double a, long double b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) {
    return 0;
  }
  return std::isnan(a) || std::isnan(b) ? HUGE_VALL : std::abs(a - b);
}

/// Parts that aren't finite count as 0. A long double holds the square of any double.
long double finite_magnitude(ExactNumber number) {
  const auto square = [](long double part) { return std::isfinite(part) ? part * part : 0; };
  return std::sqrt(square(number.real()) + square(number.imag()));
}

/// What `measure_distances` does, for the numbers that no double holds.
Distances measure_exactly(const Span& a, const Span& b, Tolerance tolerance, Block& distances) {
  const std::vector<ExactNumber> x = exact_numbers(a);
  const std::vector<ExactNumber> y = exact_numbers(b);
  Distances found;
  for (std::size_t at = 0; at < x.size(); ++at) {
    const long double real = distance_of_parts(x[at].real(), y[at].real());
    const long double imaginary = distance_of_parts(x[at].imag(), y[at].imag());
    const long double distance =
        imaginary == 0 ? real : std::sqrt(real * real + imaginary * imaginary);
    long double allowed = tolerance.absolute;
    if (tolerance.relative != 0) {
      allowed += tolerance.relative * std::max(finite_magnitude(x[at]), finite_magnitude(y[at]));
    }
    distances[at] = static_cast<double>(distance);
    found.unequal += distance != 0 ? 1 : 0;
    found.beyond_tolerance += distance > allowed ? 1 : 0;
    found.largest = std::max(found.largest, distances[at]);
  }
  return found;
}

bool is_wide_integer(DType dtype) { return dtype == DType::int64 || dtype == DType::uint64; }

/// Fills `distances` for at most a block of elements.
Distances measure_block(const Span& a, const Span& b, Tolerance tolerance, Block& distances) {
  if (detail::traits(a.dtype()).is_complex || detail::traits(b.dtype()).is_complex) {
    return measure_exactly(a, b, tolerance, distances);
  }
  const std::size_t padded = detail::round_up(a.size(), distance_lanes);
  const auto widen = [&](Block& block, const Span& numbers) {
    copy(Span(block.data(), numbers.size()), numbers);
    std::fill(block.data() + numbers.size(), block.data() + padded, 0.0);
  };
  Block other;
  widen(distances, a);
  widen(other, b);
  const Distances found = measure_distances(distances.data(), other.data(), padded, tolerance);
  const bool may_have_rounded =
      found.magnitude >= 0x1p53 && (is_wide_integer(a.dtype()) || is_wide_integer(b.dtype()));
  return may_have_rounded ? measure_exactly(a, b, tolerance, distances) : found;
}

Scalar element_at(const Span& numbers, std::size_t index) {
  return {numbers.dtype(), numbers.subspan(index, 1).data()};
}

bool have_same_bytes(const Span& a, const Span& b) {
  return a.dtype() == b.dtype() && std::memcmp(a.data(), b.data(), a.nbytes()) == 0;
}

}  // namespace

void Difference::merge(const Difference& other) {
  is_identical = is_identical && other.is_identical;
  unequal += other.unequal;
  beyond_tolerance += other.beyond_tolerance;
  if (other.largest && (!largest || other.largest->distance > largest->distance ||
                        (other.largest->distance == largest->distance &&
                         other.largest->indices < largest->indices))) {
    largest = other.largest;
  }
}

Difference difference_of(const Span& a, const Span& b, Tolerance tolerance) {
  Difference difference{.is_identical = have_same_bytes(a, b)};
  if (!detail::traits(a.dtype()).is_float() && !detail::traits(b.dtype()).is_float()) {
    tolerance.relative = 0;
  }
  for (std::size_t first = 0; !difference.is_identical && first < a.size(); first += block_size) {
    const Span x = a.subspan(first, std::min(block_size, a.size() - first));
    const Span y = b.subspan(first, x.size());
    if (have_same_bytes(x, y)) {
      continue;
    }
    Block distances;
    const Distances found = measure_block(x, y, tolerance, distances);
    difference.unequal += found.unequal;
    difference.beyond_tolerance += found.beyond_tolerance;
    if (found.largest > (difference.largest ? difference.largest->distance : 0)) {
      const auto at = static_cast<std::size_t>(
          std::find(distances.data(), distances.data() + x.size(), found.largest) -
          distances.data());
      difference.largest = {found.largest, {first + at}, element_at(x, at), element_at(y, at)};
    }
  }
  return difference;
}

}  // namespace tonnage::cli
