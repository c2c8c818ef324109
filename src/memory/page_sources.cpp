#include "memory/page_sources.hpp"

#include <memory>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/sizes.hpp>

#include "core/backend.hpp"
#include "core/profiled.hpp"
#include "os/pages.hpp"
#include "os/pinnable_pages.hpp"

namespace tonnage::memory {

using detail::backend;
using detail::mib;

AddressSpace gpu_addresses(Device gpu) {
  const int device = gpu.index();
  const std::size_t capacity = backend().info(device).memory_bytes;
  return {
      capacity,
      2 * detail::round_up(capacity, detail::page_bytes),
      [=](std::size_t bytes) { return static_cast<std::byte*>(backend().reserve(bytes, device)); },
      [=](Range range) { backend().unreserve(range.begin, range.size, device); },
      [=](Range range) { return backend().map(range.begin, range.size, device); },
      [=](Range range) { backend().unmap(range.begin, range.size, device); }};
}

PageSource host_pages(std::size_t capacity) {
  return mapped_pages({capacity, os::addresses_are_limited() ? 32 * mib : 64 * 1024 * mib,
                       os::reserve_pages,
                       [](Range range) { os::unmap_pages(range.begin, range.size); },
                       [](Range range) { return os::commit_pages(range.begin, range.size); },
                       [](Range range) { os::decommit_pages(range.begin, range.size); }});
}

PageSource pages_for(Device device) {
  if (device == Device::cpu()) {
    return host_pages(os::memory_bytes());
  }
  const bool maps_pages = device.is_cuda() && backend().maps_pages(device.index());
  return maps_pages ? mapped_pages(gpu_addresses(device)) : segments(device);
}

std::byte* map_pinned(std::size_t bytes, int device, InChildren in_children) {
  const detail::Profiled scope("pin", bytes);
  const auto map =
      in_children == InChildren::present ? os::map_pinnable : os::map_pinnable_for_this_process;
  const auto unmap = [bytes](std::byte* pages) { os::unmap_pinnable(pages, bytes); };
  std::unique_ptr<std::byte, decltype(unmap)> data(map(bytes), unmap);
  return data && detail::backend().pin(data.get(), bytes, device) ? data.release() : nullptr;
}

void unmap_pinned(std::byte* data, std::size_t bytes, int device) noexcept {
  // Pages that the driver still holds must keep their addresses, or it would take a later
  // mapping there for pinned.
  if (detail::attempt([&] { detail::backend().unpin(data, device); })) {
    os::unmap_pinnable(data, bytes);
  }
}

}  // namespace tonnage::memory
