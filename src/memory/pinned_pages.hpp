#pragma once

#include <cstddef>

namespace tonnage::memory {

/// Fresh host pages that GPUs can reach. Registering huge pages that are already touched is
/// several times faster than `cudaMallocHost`. `bytes` is a multiple of `page_bytes`.
/// Null if the system refuses.
std::byte* map_pinned(std::size_t bytes, int device);

/// Waits for the whole GPU.
void unmap_pinned(void* data, std::size_t bytes, int device) noexcept;

}  // namespace tonnage::memory
