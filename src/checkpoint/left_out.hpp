// What an open makes of the parts of a file that are not the tensors which were asked for.
#pragma once

#include "checkpoint/contents.hpp"

namespace tonnage::checkpoint {

/// Keeps what lies under the option `key`, and takes that from the names. An empty one keeps all.
/// Throws ValueError if no tensor does.
void keep_subtree(Contents& contents, const std::string& key);

/// Leaves out the tensors that `only` doesn't select, and whose names collide or aren't UTF-8.
void leave_out_bad_names(Contents& contents, const OpenOptions& options);

/// Throws FormatError for an object or an odd tensor that the options don't avoid. Adds a warning
/// that says what is left out, unless that is only plain values, which nobody but a converter
/// misses.
void judge_left_out(Contents& contents, const OpenOptions& options);

}  // namespace tonnage::checkpoint
