// The library's threads: the workers, which all calls share, and those of background jobs.
#pragma once

#include <tonnage/interop/process.hpp>

namespace tonnage::os {

using detail::parallel_for;
using detail::thread_count;

/// As `parallel_for`, for tasks that mostly wait for a disk or a server. To keep the disk's queue
/// deep, it takes 16 threads however few the cores are, unless the user has set their number.
void parallel_for_disk(std::size_t count, std::size_t width,
                       const std::function<void(std::size_t)>& task);

/// Whether any of the process's threads is running now, besides the caller and the workers. True if
/// the system won't tell.
bool other_threads_run();

/// Starts a detached thread, which may run on any of the process's CPUs, and leaves its signals to
/// the program's threads. Returns 0, or the system's error number.
int start_thread(const char* name, std::function<void()> run);

}  // namespace tonnage::os
