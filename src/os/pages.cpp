#include "os/pages.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <cerrno>
#include <tonnage/error.hpp>

namespace tonnage::os {
namespace {

/// Frees the memory behind a range. MADV_DONTNEED refuses pages that `mlock` or `mlockall` has
/// locked. Linux 5.18 has advice for those, and before that they must lose their lock.
bool discard_pages(void* data, std::size_t bytes) {
  constexpr int dont_need_locked = 24;  // MADV_DONTNEED_LOCKED.
  return madvise(data, bytes, MADV_DONTNEED) == 0 ||
         (errno == EINVAL &&
          (madvise(data, bytes, dont_need_locked) == 0 ||
           (munlock(data, bytes) == 0 && madvise(data, bytes, MADV_DONTNEED) == 0)));
}

/// No call reports MCL_FUTURE, so this tries a new mapping.
bool new_mappings_are_locked() {
  void* const page = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) {  // NOLINT(*-int-to-ptr)
    return errno == EAGAIN;
  }
  const bool is_locked = madvise(page, 1, MADV_DONTNEED) != 0 && errno == EINVAL;
  unmap_pages(page, 1);
  return is_locked;
}

bool has_limit(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0) {
    throw SystemError("can't read the process's limits on memory", errno);
  }
  return limit.rlim_cur != RLIM_INFINITY;
}

}  // namespace

std::byte* reserve_pages(std::size_t bytes) {
  using detail::page_bytes;
  // Huge pages need an aligned address: map more, and cut both ends.
  void* const wide = mmap(nullptr, bytes + page_bytes, PROT_NONE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (wide == MAP_FAILED) {  // NOLINT(*-int-to-ptr)
    return nullptr;
  }
  const std::size_t before = (0 - detail::address(wide)) % page_bytes;
  std::byte* const data = static_cast<std::byte*>(wide) + before;
  unmap_pages(wide, before);
  unmap_pages(data + bytes, page_bytes - before);
  // Kernels without transparent huge pages refuse the advice, and small pages serve.
  static_cast<void>(madvise(data, bytes, MADV_HUGEPAGE));
  return data;
}

bool commit_pages(void* data, std::size_t bytes) {
  return mprotect(data, bytes, PROT_READ | PROT_WRITE) == 0;
}

void decommit_pages(void* data, std::size_t bytes) {
  if (!discard_pages(data, bytes) || mprotect(data, bytes, PROT_NONE) != 0) {
    throw SystemError("can't give host pages back", errno);
  }
}

void prefault(void* data, std::size_t bytes) {
  const auto page = static_cast<std::size_t>(getpagesize());
  const std::size_t head = (0 - detail::address(data)) % page;
  if (bytes < head + page) {
    return;
  }
  std::byte* const first = static_cast<std::byte*>(data) + head;
  // Asking of one page is cheaper than walking all those that are there. If either call fails, as
  // the second does before Linux 5.14, the writes bring the pages in.
  if (unsigned char state = 0; mincore(first, page, &state) == 0 && (state & 1) == 0) {
    static_cast<void>(madvise(first, bytes - head, populate_write));
  }
}

std::size_t memory_bytes() {
  static const CgroupLimits limits = read_cgroup_limits();
  return memory_bytes(limits);
}

std::size_t memory_bytes(const CgroupLimits& limits) {
  struct sysinfo system {};
  if (sysinfo(&system) != 0) {
    throw SystemError("can't read the size of the host's memory", errno);
  }
  return limits.usable_bytes(system.totalram * system.mem_unit, system.totalswap * system.mem_unit);
}

bool addresses_are_limited() {
  return has_limit(RLIMIT_AS) || (has_limit(RLIMIT_MEMLOCK) && new_mappings_are_locked());
}

void unmap_pages(void* data, std::size_t bytes) noexcept {
  // At the limit on mappings, the system can't split one. The memory can still be given back.
  if (bytes != 0 && munmap(data, bytes) != 0) {
    static_cast<void>(discard_pages(data, bytes));
  }
}

OwnedPages new_page() {
  OwnedPages page(reserve_pages(detail::page_bytes));
  if (!page || !commit_pages(page.get(), detail::page_bytes)) {
    throw std::bad_alloc();
  }
  return page;
}

}  // namespace tonnage::os
