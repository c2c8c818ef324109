// The limits that control groups put on this process, as a container or a job scheduler sets them.
// Both versions are read, with every enclosing group that the process can see. What can't be read
// counts as no limit, so that a sandbox which hides these files stays usable.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace tonnage::os {

/// Each is SIZE_MAX where there is no limit.
struct CgroupLimits {
  /// The quota of CPU time, rounded up to whole CPUs.
  std::size_t cpus = SIZE_MAX;
  std::size_t memory_bytes = SIZE_MAX;
  /// Version 2 limits swap by itself, and version 1 together with memory.
  std::size_t swap_bytes = SIZE_MAX;
  std::size_t memory_and_swap_bytes = SIZE_MAX;
  /// What the fullest group has left for all its processes. The page cache counts as free.
  std::size_t free_bytes = SIZE_MAX;

  /// The memory and swap that the process may use on a machine that has these amounts.
  std::size_t usable_bytes(std::size_t machine_memory, std::size_t machine_swap) const;
};

/// Reads the limits as they are now. `root` is a folder that stands for "/".
CgroupLimits read_cgroup_limits(const std::string& root = {});

}  // namespace tonnage::os
