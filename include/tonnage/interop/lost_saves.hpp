// A save is lost if it fails in the background and nobody gets its error. A process that has lost a
// save exits with status 1 in place of 0.
#pragma once

#include <tonnage/export.hpp>

namespace tonnage::detail {

/// A program's own warning handler counts as getting the error. A front whose handlers only print
/// calls this, once, so that they don't.
TONNAGE_API void count_warned_saves_as_lost() noexcept;

/// For a process that will end without running its exit handlers. Call `finish_jobs` first.
TONNAGE_API bool has_lost_a_save() noexcept;

}  // namespace tonnage::detail
