// Inputs for conversions, with the right results.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <functional>
#include <span>
#include <tonnage/dtype.hpp>
#include <vector>

namespace tonnage::test {

using Bytes = std::vector<std::byte>;

/// The standard library's own compares byte by byte, which is slow under a sanitizer.
bool operator==(const Bytes& a, const Bytes& b);

Bytes random_bytes(std::size_t size, std::uint64_t seed = 1);

struct Cases {
  DType to;
  DType from;
  Bytes input{};
  Bytes expected{};

  std::size_t size() const { return input.size() / element_size(from); }
  /// Cut short, or repeated, to `size` elements.
  Cases resized(std::size_t size) const;
  /// Any NaN matches any other, unless the two dtypes are one.
  testing::AssertionResult match(std::span<const std::byte> actual) const;
};

/// Those in data/cast-vectors.csv.
Cases listed_cases(DType to, DType from);

/// The listed cases, then every bit pattern of an 8- or 16-bit source. A wider source has seeded
/// values of every scale instead, many of them on or beside a tie. The count is odd.
Cases all_cases(DType to, DType from);

/// Stops at the first pair that fails.
void for_every_pair(const std::function<void(const Cases&)>& check);

}  // namespace tonnage::test
