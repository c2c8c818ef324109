// The shell patterns of the options `keep` and `only`.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <tonnage/checkpoint.hpp>
#include <vector>

#include "formats/listing.hpp"

namespace tonnage::checkpoint {

struct Matches {
  /// For each tensor, whether any pattern matches it.
  std::vector<bool> tensors;
  /// The patterns that match none.
  std::vector<std::string> unused;

  /// Throws ValueError for an unused pattern, or with `force` only warns. The message starts with
  /// `file`, and `purpose` follows the pattern.
  void check(const std::string& file, std::string_view purpose, bool force,
             const WarningHandler& on_warning) const;
};

/// A pattern must match a whole name. A tensor's own name stands for that tensor alone, even
/// with brackets in it.
Matches match(std::span<const TensorInfo> tensors, const std::vector<std::string>& patterns);
/// For each, whether any pattern matches it.
std::vector<bool> match(std::span<const formats::LeftOut> others,
                        const std::vector<std::string>& patterns);

/// For `Checkpoint::select` under the option `only`, where an unused pattern is never an error.
inline WarningHandler or_ignored(const WarningHandler& on_warning) {
  return on_warning ? on_warning : [](const std::string& /*message*/) {};
}

}  // namespace tonnage::checkpoint
