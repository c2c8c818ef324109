#pragma once

#include <tonnage/device.hpp>

namespace tonnage::memory {

/// Frees as `cuda_malloc_allocator(device)` does, without taking memory to make one.
void cuda_free(void* data, Device device);

}  // namespace tonnage::memory
