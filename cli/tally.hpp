// What `load` and `convert` do and report alike.
#pragma once

#include "verbs.hpp"

namespace tonnage::cli {

/// The whole checkpoint, or just the selection if a tensor outside that keeps it from opening.
Checkpoint open_for(const std::string& path, OpenOptions opening,
                    const std::vector<std::string>& only);

/// The tensors that `--only` selects. Without that option, all. A pattern that matches nothing is
/// an error even with `--force`, which a conversion in place needs anyway.
Checkpoint selected(const Checkpoint& checkpoint, const std::vector<std::string>& only);

/// A finished load or save of a whole checkpoint.
struct Job {
  const Checkpoint& checkpoint;
  std::optional<DType> dtype;
  /// What the options made of each tensor, before any was quantised.
  std::vector<DType> dtypes;
  const std::vector<std::string>& overflowed;
  double seconds;
  /// What a save that quantises has written.
  std::optional<Checkpoint> quantised{};
  /// A load reads and holds tied tensors once, and a save writes each.
  bool shares_ties = false;
};

/// Counts what the job did, and prints notes on what may have gone wrong. The text starts with
/// `file`, has `where` after the size, and doesn't end its last line.
Report tally(const Job& job, const std::string& file, std::string_view where);

}  // namespace tonnage::cli
