#include "os/page_cache.hpp"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <tonnage/interop/sizes.hpp>

namespace tonnage::os {
namespace {

/// MADV_POPULATE_READ, from Linux 5.14.
constexpr int populate_read = 22;

/// What the system won't tell counts as cached.
bool is_missing(const File& file, const CacheWindow& window, std::uint64_t offset) {
  // To other users `mincore` says that all is cached. This way may start a read.
  if (const uid_t user = geteuid(); user != 0 && user != file.owner()) {
    std::byte byte{};
    const iovec part{&byte, 1};
    return preadv2(file.descriptor(), &part, 1, static_cast<off_t>(offset), RWF_NOWAIT) < 0 &&
           errno == EAGAIN;
  }
  unsigned char resident = 0;
  const std::uint64_t page = offset - offset % static_cast<std::size_t>(getpagesize());
  return mincore(window.at(page), 1, &resident) == 0 && (resident & 1) == 0;
}

}  // namespace

bool is_cold(const File& file, std::span<const std::uint64_t> samples) {
  if (samples.empty()) {
    return false;
  }
  const auto [first, last] = std::ranges::minmax(samples);
  const std::optional<CacheWindow> window = CacheWindow::map(file, {first, last + 1});
  const auto lacks = [&](std::uint64_t offset) { return is_missing(file, *window, offset); };
  return window && 4 * std::ranges::count_if(samples, lacks) > std::ssize(samples);
}

// One fault in a mapping with this advice reads the huge page, and nothing beyond it.
void cache_huge_page(const File& file, std::uint64_t offset) {
  if (const auto window = CacheWindow::map(file, {offset, offset + 1});
      window && madvise(window->data(), window->size(), MADV_HUGEPAGE) == 0 &&
      madvise(window->data(), window->size(), MADV_RANDOM) == 0) {
    window->populate();
  }
}

std::optional<CacheWindow> CacheWindow::map(const File& file, detail::ByteRange range) {
  const auto page = static_cast<std::size_t>(getpagesize());
  const std::uint64_t offset = range.begin - range.begin % page;
  const std::size_t bytes = detail::round_up(range.end - offset, page);
  void* const pages =
      mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file.descriptor(), static_cast<off_t>(offset));
  if (pages == MAP_FAILED) {  // NOLINT(*-int-to-ptr)
    return std::nullopt;
  }
  return CacheWindow(static_cast<std::byte*>(pages), bytes, offset);
}

void CacheWindow::populate() const { static_cast<void>(madvise(data(), size(), populate_read)); }

}  // namespace tonnage::os
