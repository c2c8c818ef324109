// Lays tensors out in the files of a new checkpoint. It writes nothing.
#pragma once

#include <span>
#include <vector>

#include "checkpoint/target.hpp"

namespace tonnage::checkpoint {

struct FilePlan {
  formats::FileLayout layout;
  std::size_t data_bytes = 0;

  std::size_t size() const { return layout.header.size() + data_bytes; }
};

/// A tensor as it will be written.
struct Result : TensorInfo {
  /// The number of the tensor that it is made from. A weight's scales follow the weight.
  std::size_t origin;
};

/// The plans point into `tensors`. `source` is the checkpoint that they come from, or null. Throws
/// ValueError or TypeError for what the format can't hold.
std::vector<FilePlan> plan_files(std::span<const Result> tensors, const Target& target,
                                 const Contents* source, const SaveRequest& request);

}  // namespace tonnage::checkpoint
