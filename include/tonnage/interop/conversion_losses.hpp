#pragma once

#include <cstdint>

namespace tonnage::detail {

/// What the conversion of one tensor has seen. Its parts are converted by many threads and kernels,
/// which only ever store a 1. Where a GPU converts, this lies in pinned memory.
struct ConversionLosses {
  std::uint8_t overflowed = 0;
  /// A part that wasn't all zeros became so.
  std::uint8_t vanished = 0;
  /// A part has a result other than zero.
  std::uint8_t survived = 0;

  bool became_all_zeros() const { return vanished != 0 && survived == 0; }

  /// Adds what another part of the tensor has shown.
  ConversionLosses& operator|=(const ConversionLosses& other) {
    overflowed |= other.overflowed;
    vanished |= other.vanished;
    survived |= other.survived;
    return *this;
  }
};

}  // namespace tonnage::detail
