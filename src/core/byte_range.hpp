#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace tonnage::detail {

/// Offsets in a file or another source, or addresses.
struct ByteRange {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  std::size_t size() const { return end - begin; }
  /// Both ranges, and all that lies between them.
  ByteRange joined(ByteRange other) const {
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
};

}  // namespace tonnage::detail
