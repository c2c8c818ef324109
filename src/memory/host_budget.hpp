// Linux grants host memory that it doesn't have, and kills the process once the pages are written.
// A call that is about to fill many blocks asks here first, and gets an error instead.
#pragma once

#include <cstddef>
#include <string_view>

namespace tonnage::memory {

/// Throws OutOfMemoryError if `bytes` more of `cpu` or `pinned` memory can't fit beside what this
/// process holds, within the memory and swap of the machine and of the process's cgroup. The
/// message starts with `what`, such as "model.safetensors: the load".
///
/// Only what is sure to fail is refused: the page cache, the pools' caches and other processes'
/// memory all count as free. Less than 32 MiB always passes, with no system call.
void require_host_memory(std::size_t bytes, std::string_view what);

/// An estimate of what more all the host's processes could take without swapping, or passing the
/// limit of this one's cgroup. `detail::spare_host_bytes` is this rank's share of it.
std::size_t free_host_bytes();

}  // namespace tonnage::memory
