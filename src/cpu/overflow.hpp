#pragma once

#include <atomic>
#include <cstdint>
#include <tonnage/span.hpp>

namespace tonnage::cpu {

/// Looks, before they are converted, for floats that are too large for another float dtype.
class OverflowWatch {
 public:
  static bool can_overflow(DType to, DType from);

  /// The pair can overflow.
  OverflowWatch(DType to, DType from);

  /// `elements` are contiguous, on the host, and of dtype `from`. Any thread may call.
  void scan(const Span& elements);
  bool has_seen() const { return seen_; }

 private:
  // The magnitudes that overflow, as bits: they sort as their values do.
  std::uint64_t first_ = 0;
  std::uint64_t count_ = 0;
  std::atomic<bool> seen_ = false;
};

}  // namespace tonnage::cpu
