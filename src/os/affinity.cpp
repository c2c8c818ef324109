#include "os/affinity.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <tonnage/error.hpp>
#include <tonnage/interop/text.hpp>
#include <vector>

#include "os/kernel_text.hpp"

namespace tonnage::os {
namespace {

constexpr std::size_t max_threads = 1024;

/// With OMP_PROC_BIND, OpenMP narrows the main thread to one core before `main`. Its places
/// are what the process had before that.
void add_openmp_places(CpuMask& mask) {
  const auto find = []<class Function>(const char* name, Function*& function) {
    function = reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
    return function != nullptr;
  };
  int (*count_places)() = nullptr;
  int (*count_cpus)(int) = nullptr;
  void (*list_cpus)(int, int*) = nullptr;
  if (variable({"OMP_PROC_BIND", "OMP_PLACES"}).empty() ||
      !find("omp_get_num_places", count_places) || !find("omp_get_place_num_procs", count_cpus) ||
      !find("omp_get_place_proc_ids", list_cpus)) {
    return;
  }
  for (int place = 0; place < count_places(); ++place) {
    std::vector<int> cpus(static_cast<std::size_t>(count_cpus(place)));
    list_cpus(place, cpus.data());
    for (const int cpu : cpus) {
      CPU_SET_S(cpu, sizeof(mask), mask.data());
    }
  }
}

std::string thread_setting() { return variable({"TONNAGE_NUM_THREADS"}); }

}  // namespace

bool thread_count_is_set() { return !thread_setting().empty(); }

CpuMask process_affinity() {
  CpuMask mask{};
  if (sched_getaffinity(getpid(), sizeof(mask), mask.data()) != 0) {
    throw SystemError("can't read the process's CPU affinity", errno);
  }
  add_openmp_places(mask);
  return mask;
}

std::size_t choose_thread_count(const CpuMask& affinity, std::size_t quota) {
  const std::string text = thread_setting();
  if (text.empty()) {
    const auto cpus = static_cast<std::size_t>(CPU_COUNT_S(sizeof(affinity), affinity.data()));
    return std::min({cpus, quota, max_threads});
  }
  const std::size_t count = detail::to_number(text).value_or(0);
  if (count < 1 || count > max_threads) {
    throw ValueError(fmt::format("TONNAGE_NUM_THREADS is {}, but must be a number from 1 to {}",
                                 detail::quote(text), max_threads));
  }
  return count;
}

}  // namespace tonnage::os
