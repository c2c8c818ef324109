#pragma once

#include <cstddef>
#include <span>
#include <string>

namespace tonnage::cli {

struct Sample {
  std::size_t live_bytes;
  std::size_t reserved_bytes;
};

/// An SVG chart of one sample for each operation.
std::string plot(std::span<const Sample> samples);

}  // namespace tonnage::cli
