#include "memory/host_budget.hpp"

#include <fmt/format.h>
#include <malloc.h>

#include <algorithm>
#include <tonnage/error.hpp>
#include <tonnage/interop/process.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>
#include <tonnage/pool.hpp>

#include "memory/defaults.hpp"
#include "os/cgroup.hpp"
#include "os/kernel_text.hpp"
#include "os/pages.hpp"

namespace tonnage::memory {
namespace {

constexpr std::size_t min_checked_bytes = 32 * detail::mib;

std::size_t bytes_under(std::string_view text, std::string_view key) {
  return os::keyed_number(text, key).value_or(0) * detail::kib;
}

/// The process's private pages, resident or swapped out, and the pinned blocks among its shared
/// pages. Its other shared pages may be charged to another cgroup.
std::size_t held_host_bytes() {
  const std::string status = os::read_kernel_text("/proc/self/status");
  return bytes_under(status, "RssAnon:") + bytes_under(status, "VmSwap:") +
         std::min(bytes_under(status, "RssShmem:"), live_pinned_bytes());
}

/// What the host's pools cache, and what other allocators have offered back to the system.
std::size_t reusable_host_bytes() {
  const auto cached = [](const Pool& pool) {
    const PoolUsage usage = pool.usage();
    return usage.reserved_bytes - usage.live_bytes;
  };
  const auto own = default_pool(Device::cpu());
  const auto chosen = std::dynamic_pointer_cast<Pool>(default_allocator(Device::cpu()));
  return cached(*own) + (chosen && chosen != own ? cached(*chosen) : 0) +
         bytes_under(os::read_kernel_text("/proc/self/smaps_rollup"), "LazyFree:");
}

/// 0 unless the variable starts with a number.
std::size_t number_in_variable(const char* name) {
  return os::leading_number(os::variable({name})).value_or(0);
}

/// The number of the job's processes on this host, as their launcher tells it.
std::size_t local_rank_count() {
  // Those of torchrun, DeepSpeed, Open MPI, MPICH and srun. A launcher may run within a later one.
  for (const char* name : {"LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE",
                           "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE"}) {
    if (const std::size_t count = number_in_variable(name); count != 0) {
      return count;
    }
  }
  // Some launchers tell only the size of the whole job. Few hosts have more than 8 GPUs.
  return std::clamp<std::size_t>(number_in_variable("WORLD_SIZE"), 1, 8);
}

}  // namespace

void require_host_memory(std::size_t bytes, std::string_view what) {
  const auto fits = [bytes](std::size_t held, std::size_t limit) {
    return held <= limit && bytes <= limit - held;
  };
  if (bytes < min_checked_bytes || fits(held_host_bytes(), os::memory_bytes())) {
    return;
  }
  // A refusal is worth a slower and closer look. The cgroup's limit may have been raised, too.
  malloc_trim(0);
  const std::size_t all = held_host_bytes();
  const std::size_t held = all - std::min(all, reusable_host_bytes());
  const std::size_t limit = os::memory_bytes(os::read_cgroup_limits());
  if (fits(held, limit)) {
    return;
  }
  using detail::format_bytes;
  throw OutOfMemoryError(fmt::format(
      "{} needs {} of host memory, but this process holds {} of the {} that {}, swap included; "
      "take fewer tensors at a time, a narrower dtype, or a GPU as the device",
      what, format_bytes(bytes), format_bytes(held), format_bytes(limit),
      limit < os::memory_bytes({}) ? "its cgroup allows" : "the machine has"));
}

// The process's own figure serves where a sandbox shows a cgroup's limit and not its use.
std::size_t free_host_bytes() {
  const os::CgroupLimits limits = os::read_cgroup_limits();
  const std::size_t limit = os::memory_bytes(limits);
  return std::min({bytes_under(os::read_kernel_text("/proc/meminfo"), "MemAvailable:"),
                   limits.free_bytes, limit - std::min(limit, held_host_bytes())});
}

}  // namespace tonnage::memory

// Ranks save, load and offload at the same moment, so none sees what the others are about to take.
std::size_t tonnage::detail::spare_host_bytes() {
  return memory::free_host_bytes() / memory::local_rank_count();
}
