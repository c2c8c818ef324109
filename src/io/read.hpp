// Reads tensors, or slices of them, into memory on any devices.
#pragma once

#include <vector>

#include "io/contents.hpp"

namespace tonnage::io {

/// `dst` is writable, has the slice's size, and overlaps no other.
struct Read {
  std::size_t tensor;
  std::optional<Slice> slice;
  Span dst;
};

/// Runs one job for each device, in the files' order.
void read(const Contents& contents, std::vector<Read> reads, const ReadOptions& options);

}  // namespace tonnage::io
