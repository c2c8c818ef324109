#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <tonnage/interop/malloc_pages.hpp>
#include <tonnage/interop/sizes.hpp>
#include <utility>
#include <vector>

#include "core/byte_range.hpp"
#include "core/move.hpp"
#include "os/pages.hpp"

namespace tonnage::detail {
namespace {

void advise_on_run(std::span<const ByteRange> run, std::size_t small_page) {
  const std::uintptr_t first = run.front().begin / small_page * small_page;
  const std::uintptr_t last = run.back().end;
  if (last - first < page_bytes) {
    return;
  }
  static_cast<void>(madvise(pointer_to(first), last - first, MADV_HUGEPAGE));
  // malloc has written a header before each block, which left a small page there.
  std::uintptr_t collapsed = 0;
  for (const auto& [begin, end] : run) {
    const std::uintptr_t page = begin / page_bytes * page_bytes;
    if (page >= first && page + page_bytes <= last && std::exchange(collapsed, page) != page) {
      static_cast<void>(madvise(pointer_to(page), page_bytes, os::collapse_to_huge));
    }
  }
}

}  // namespace

void use_huge_pages(std::span<const Span> blocks) {
  std::vector<ByteRange> ranges;
  for (const Span& block : blocks) {
    if (block.device() == Device::cpu() && block.is_contiguous() && block.size() != 0) {
      ranges.push_back({address(block.data()), address(block.data()) + block.nbytes()});
    }
  }
  std::ranges::sort(ranges, {}, &ByteRange::begin);
  // A run's blocks have at most a small page between them.
  const auto small_page = static_cast<std::size_t>(getpagesize());
  for (std::size_t first = 0, end = 1; first < ranges.size(); ++end) {
    if (end == ranges.size() || ranges[end].begin > ranges[end - 1].end + small_page) {
      advise_on_run(std::span(ranges).subspan(first, end - first), small_page);
      first = end;
    }
  }
}

void count_freed_bytes(std::size_t bytes) noexcept {
  static std::atomic<std::size_t> freed = 0;
  if (freed.fetch_add(bytes) + bytes >= 32 * mib) {
    freed = 0;
    static_cast<void>(malloc_trim(0));  // It only tells whether there was anything to return.
  }
}

}  // namespace tonnage::detail
