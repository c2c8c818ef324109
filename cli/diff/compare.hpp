// Reads the tensors that two checkpoints share, and measures their differences.
//
// Small tensors and the pieces of large ones are packed into batches of a few MiB. Both sides of a
// batch are read at once, each in its own dtype, and then all threads compare them.
#pragma once

#include <array>
#include <span>
#include <tonnage/checkpoint.hpp>

#include "diff/difference.hpp"

namespace tonnage::cli {

/// A tensor of A, and its counterpart in B.
struct TensorPair {
  /// Whether the elements pair up: the shapes are equal, and both are numbers or have one encoding.
  bool is_comparable() const;
  /// Whether the elements are the bytes of an encoding, and not numbers.
  bool is_encoded() const { return !tensors[0]->encoding().is_plain; }

  std::array<const TensorInfo*, 2> tensors;
  /// The checkpoints to read them from.
  std::array<const Checkpoint*, 2> sources;
  Difference difference{};
};

/// Sets each pair's `difference`. The tolerance doesn't apply to encoded bytes. `progress` counts
/// the bytes of both sides, and may be called from any thread, though by one at a time.
void compare(std::span<TensorPair> pairs, Tolerance tolerance, const Progress& progress);

}  // namespace tonnage::cli
