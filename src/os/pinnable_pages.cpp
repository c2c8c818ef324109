#include "os/pinnable_pages.hpp"

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <tonnage/interop/cleanup.hpp>

#include "core/fork.hpp"
#include "core/sure_allocator.hpp"
#include "os/descriptor.hpp"
#include "os/pages.hpp"
#include "os/workers.hpp"

namespace tonnage::os {
namespace {

using detail::page_bytes;

/// The private mapping that waits for a child, by the address of the range that it will replace.
struct ChildViews {
  void in_child() {
    for (auto& [data, view] : by_range) {
      if (!view) {  // This is a child's child, and the range is private already.
        continue;
      }
      const std::size_t bytes = view.get_deleter().bytes;
      if (commit_pages(view.get(), bytes) &&
          mremap(view.get(), bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, data) == data) {
        static_cast<void>(view.release());  // NOLINT(*-unused-return-value)
      } else {  // A write then faults, which is better than changing the parent's data.
        static_cast<void>(mprotect(data, bytes, PROT_READ));
      }
    }
  }

  std::mutex mutex;
  detail::SureMap<std::byte*, OwnedPages> by_range;
};

ChildViews& child_views() { return detail::kept_across_forks<ChildViews>(); }

/// Puts a new file's pages behind reserved addresses. After a failure, those can only be unmapped.
bool map_unnamed_file(std::byte* data, std::size_t bytes) {
  // Growing any file beyond this limit raises SIGXFSZ.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < bytes) {
    return false;
  }
  const Descriptor file(memfd_create("pinned", MFD_CLOEXEC));
  if (file.get() < 0 || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
      mmap(data, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(), 0) != data) {
    return false;
  }
  void* const pages = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE, file.get(), 0);
  if (pages == MAP_FAILED) {  // NOLINT(*-int-to-ptr)
    return false;
  }
  OwnedPages view(static_cast<std::byte*>(pages), {bytes});
  const std::lock_guard lock(child_views().mutex);
  child_views().by_range.emplace(data, std::move(view));
  return true;
}

/// Huge pages are made five times as fast as small ones, and pinned faster too. All of this is
/// advice: pinning brings in the pages that are still missing, or reports that it can't.
void fill_unnamed_file(std::byte* data, std::size_t bytes) {
  static_cast<void>(madvise(data, bytes, MADV_HUGEPAGE));
  constexpr std::size_t step = 8 * page_bytes;
  parallel_for(detail::divide_up(bytes, step), thread_count(), [&](std::size_t index) {
    std::byte* const first = data + index * step;
    const std::size_t size = std::min(step, bytes - index * step);
    // Only a range that has a small page can be collapsed to a huge one.
    for (std::size_t offset = 0; offset < size; offset += page_bytes) {
      static_cast<void>(madvise(first + offset, 1, populate_write));
    }
    static_cast<void>(madvise(first, size, collapse_to_huge));
    static_cast<void>(madvise(first, size, populate_write));
  });
}

OwnedPages map_private_pages(std::size_t bytes) {
  OwnedPages range(reserve_pages(bytes), {bytes});
  if (!range || !commit_pages(range.get(), bytes)) {
    return {nullptr, {0}};
  }
  parallel_for(bytes / page_bytes, thread_count(),
               [&](std::size_t page) { range.get()[page * page_bytes] = std::byte{0}; });
  return range;
}

}  // namespace

std::byte* map_pinnable(std::size_t bytes) {
  const auto unmap = [bytes](std::byte* data) { unmap_pinnable(data, bytes); };
  std::unique_ptr<std::byte, decltype(unmap)> range(reserve_pages(bytes), unmap);
  if (range && map_unnamed_file(range.get(), bytes)) {
    fill_unnamed_file(range.get(), bytes);
    return range.release();
  }
  range.reset();
  return map_private_pages(bytes).release();
}

std::byte* map_pinnable_for_this_process(std::size_t bytes) {
  OwnedPages range = map_private_pages(bytes);
  // Besides the copy, this spares a fault of Linux before 5.12: the parent's next write could move
  // it to a copy of a pinned page, while the GPU goes on with the old one.
  return range && madvise(range.get(), bytes, MADV_DONTFORK) == 0 ? range.release() : nullptr;
}

void unmap_pinnable(std::byte* data, std::size_t bytes) noexcept {
  detail::attempt([&] {
    const std::lock_guard lock(child_views().mutex);
    child_views().by_range.erase(data);
  });
  unmap_pages(data, bytes);
}

}  // namespace tonnage::os
