#include "memory/pinned_pages.hpp"

#include <memory>

#include "core/backend.hpp"
#include "core/cleanup.hpp"
#include "core/profiled.hpp"
#include "cpu/pages.hpp"
#include "cpu/workers.hpp"

namespace tonnage::memory {

std::byte* map_pinned(std::size_t bytes, int device) {
  const detail::Profiled scope("pin", bytes);
  const auto unmap = [bytes](std::byte* pages) { cpu::unmap_pages(pages, bytes); };
  std::unique_ptr<std::byte, decltype(unmap)> data(cpu::reserve_pages(bytes), unmap);
  if (!data || !cpu::commit_pages(data.get(), bytes)) {
    return nullptr;
  }
  cpu::parallel_for(bytes / detail::page_bytes, cpu::thread_count(), [&](std::size_t page) {
    data.get()[page * detail::page_bytes] = std::byte{0};
  });
  return detail::backend().pin(data.get(), bytes, device) ? data.release() : nullptr;
}

void unmap_pinned(void* data, std::size_t bytes, int device) noexcept {
  // Pages that the driver still holds must keep their addresses, or it would take a later
  // mapping there for pinned.
  if (detail::attempt([&] { detail::backend().unpin(data, device); })) {
    cpu::unmap_pages(data, bytes);
  }
}

}  // namespace tonnage::memory
