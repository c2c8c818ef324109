// What `diff` has found, and its verdict as text, as JSON and as an exit status.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "diff/compare.hpp"
#include "verbs.hpp"

namespace tonnage::cli {

struct Comparison {
  struct Side {
    std::string path;
    /// The tensors whose names the other side lacks.
    std::vector<const TensorInfo*> unpaired{};
    /// As `Checkpoint::left_out` gives them.
    std::vector<std::pair<std::string, std::string>> left_out{};
  };

  std::array<Side, 2> sides;
  /// Without one, two tensors agree only if they are identical.
  std::optional<Tolerance> tolerance;
  std::vector<TensorPair> pairs{};
};

Report report_on(const Comparison& comparison);

}  // namespace tonnage::cli
