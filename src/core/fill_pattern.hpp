#pragma once

#include <array>
#include <cstddef>
#include <tonnage/scalar.hpp>

namespace tonnage::detail {

/// The 16 bytes that lie `offset` bytes into a run of `value`. Every element size divides 16, so
/// one byte-wise fill serves all dtypes.
inline std::array<std::byte, 16> fill_pattern(const Scalar& value, std::size_t offset) {
  const auto* const element = static_cast<const std::byte*>(value.data());
  const std::size_t size = element_size(value.dtype());
  std::array<std::byte, 16> pattern{};
  for (std::byte& byte : pattern) {
    byte = element[offset++ & (size - 1)];
  }
  return pattern;
}

}  // namespace tonnage::detail
