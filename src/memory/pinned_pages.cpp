#include "memory/pinned_pages.hpp"

#include <fmt/format.h>

#include <tonnage/error.hpp>

#include "core/backend.hpp"
#include "core/cleanup.hpp"
#include "core/text.hpp"
#include "cpu/pages.hpp"
#include "cpu/workers.hpp"

namespace tonnage::memory {

std::byte* map_pinned(std::size_t bytes, int device) {
  std::byte* const data = cpu::map_pages(bytes);
  try {
    cpu::parallel_for(detail::divide_up(bytes, cpu::huge_page_bytes), cpu::thread_count(),
                      [&](std::size_t page) { data[page * cpu::huge_page_bytes] = std::byte{0}; });
    if (!detail::backend().pin(data, bytes, device)) {
      throw OutOfMemoryError(
          fmt::format("pinned: can't allocate {}: the system won't pin that much more",
                      detail::format_bytes(bytes)));
    }
  } catch (...) {
    cpu::unmap_pages(data, bytes);
    throw;
  }
  return data;
}

void unmap_pinned(void* data, std::size_t bytes, int device) noexcept {
  // Pages that the driver still holds must keep their addresses, or it would take a later
  // mapping there for pinned.
  if (detail::attempt([&] { detail::backend().unpin(data, device); })) {
    cpu::unmap_pages(data, bytes);
  }
}

}  // namespace tonnage::memory
