// Reads a column-major array in row-major runs, in bounded memory.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "transfer/source.hpp"

namespace tonnage::transfer {

/// One axis of the stored array, and the range of it that is wanted.
struct Axis {
  std::size_t length;
  std::size_t begin;
  std::size_t size;
};

/// Elements on the host, and their place in the row-major order of all that are wanted.
struct Run {
  std::size_t first;
  Span elements;
};

/// Cuts what is wanted into tiles that have long runs both in `src` and in the result. Worker
/// threads read and turn them, and call `take` with each one's runs. There is at least one axis.
void transpose(const Source& src, const std::vector<Axis>& axes,
               const std::function<void(std::span<const Run>)>& take, Meter& meter);

}  // namespace tonnage::transfer
