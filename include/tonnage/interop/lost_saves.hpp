// A save is lost if it fails in the background and nobody gets its error from `result`. A process
// that has lost a save exits with status 1 in place of 0.
#pragma once

#include <string>
#include <tonnage/export.hpp>
#include <tonnage/job.hpp>

namespace tonnage::detail {

/// Like `failed_job`, for a save that couldn't start.
TONNAGE_API Job failed_save(const std::string& path);

/// For a process that will end without running its exit handlers. Call `finish_jobs` first.
TONNAGE_API bool has_lost_a_save() noexcept;

}  // namespace tonnage::detail
