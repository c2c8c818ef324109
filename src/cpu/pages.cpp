#include "cpu/pages.hpp"

#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <tonnage/error.hpp>

#include "core/text.hpp"

namespace tonnage::cpu {
namespace {

std::byte* map(std::size_t length, std::size_t requested) {
  void* const data =
      mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {  // NOLINT(*-int-to-ptr)
    throw OutOfMemoryError(fmt::format("cpu: can't allocate {}: {}",
                                       detail::format_bytes(requested),
                                       std::generic_category().message(errno)));
  }
  return static_cast<std::byte*>(data);
}

}  // namespace

std::byte* map_pages(std::size_t bytes) {
  if (bytes < huge_page_bytes || bytes > detail::max_bytes) {
    return map(bytes, bytes);
  }
  // Huge pages need an aligned address: map more, and cut both ends.
  const std::size_t length = detail::round_up(bytes, static_cast<std::size_t>(getpagesize()));
  std::byte* const wide = map(length + huge_page_bytes, bytes);
  const std::size_t before = (0 - detail::address(wide)) % huge_page_bytes;
  unmap_pages(wide, before);
  unmap_pages(wide + before + length, huge_page_bytes - before);
  // Kernels without transparent huge pages refuse the advice, and small pages serve.
  static_cast<void>(madvise(wide + before, length, MADV_HUGEPAGE));
  return wide + before;
}

void unmap_pages(void* data, std::size_t bytes) noexcept {
  // At the limit on mappings, the system can't split one. The memory can still be given back.
  if (bytes != 0 && munmap(data, bytes) != 0) {
    static_cast<void>(madvise(data, bytes, MADV_DONTNEED));
  }
}

}  // namespace tonnage::cpu
