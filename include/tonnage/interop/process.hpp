// The GPUs, the threads and the jobs of this process.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <tonnage/device.hpp>
#include <tonnage/job.hpp>
#include <vector>

namespace tonnage::detail {

/// Gives `cuda` its index. Throws DeviceError if the device needs a GPU that isn't there.
TONNAGE_API Device resolve(Device device);

struct GpuInfo {
  std::string name;
  std::string architecture;
  std::size_t memory_bytes;
  /// The same in every process.
  std::string uuid;
};

/// Throws a DeviceError that says why, if no GPU can be used.
TONNAGE_API std::vector<GpuInfo> list_gpus();

/// This rank's even share of what the host has free, without swapping or passing a cgroup's limit.
TONNAGE_API std::size_t spare_host_bytes();

/// What no pool and no other library holds of a GPU's memory.
TONNAGE_API std::size_t free_bytes(Device gpu);

/// Highway's name for the SIMD target in use, such as "AVX2".
TONNAGE_API std::string_view simd_target();

/// The threads that one call may use, its own included: TONNAGE_NUM_THREADS, or else the CPUs in
/// the process's affinity mask, within its cgroup's quota. They are read once in each process.
/// Starts no thread.
TONNAGE_API std::size_t thread_count();

/// Runs `task(0)` to `task(count - 1)` on at most `width` threads, the caller's among them. Tasks
/// start in order, and concurrent calls get workers in turn, task by task.
///
/// After an exception no further task starts, and it is rethrown once the running ones end.
TONNAGE_API void parallel_for(std::size_t count, std::size_t width,
                              const std::function<void(std::size_t)>& task);

/// A job that has failed with the exception that is being handled. `what` starts its report.
TONNAGE_API Job failed_job(std::string what);

/// Does what a normal exit does: waits for the saves, cancels and waits for the other jobs, and
/// reports the errors that nobody collected. For a runtime that shuts down before the process.
TONNAGE_API void finish_jobs() noexcept;

// A save is lost if it fails in the background and nobody gets its error from `result`. A process
// that has lost a save exits with status 1 in place of 0.

/// Like `failed_job`, for a save that couldn't start.
TONNAGE_API Job failed_save(const std::string& path);

/// For a process that will end without running its exit handlers. Call `finish_jobs` first.
TONNAGE_API bool has_lost_a_save() noexcept;

}  // namespace tonnage::detail
