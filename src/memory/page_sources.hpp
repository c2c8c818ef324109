// Where each device's pages come from.
#pragma once

#include <cstddef>
#include <tonnage/device.hpp>

#include "memory/pages.hpp"

namespace tonnage::memory {

/// The best kind that the device has. A GPU has its index.
PageSource pages_for(Device device);

PageSource host_pages(std::size_t capacity);

/// For a GPU that has its index, and that maps pages.
AddressSpace gpu_addresses(Device gpu);

/// Whether a forked child can use the pages. A fork copies neither kind.
enum class InChildren : bool { absent, present };

/// Fresh host pages that GPUs can reach. Registering huge pages that are already touched is
/// several times faster than `cudaMallocHost`. `bytes` is a multiple of `page_bytes`.
/// Null if the system refuses.
std::byte* map_pinned(std::size_t bytes, int device, InChildren in_children);

/// Waits for the whole GPU.
void unmap_pinned(std::byte* data, std::size_t bytes, int device) noexcept;

}  // namespace tonnage::memory
