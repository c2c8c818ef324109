// Thrust's and CUB's ways from float32 to bfloat16. Both throw if CUDA fails.
#pragma once

#include <cstddef>

/// From the host to the GPU. Complete when it returns.
void thrust_upload(void* dst, const float* src, std::size_t size);

/// On the GPU. False where CUB is too old to have DeviceTransform.
bool cub_convert(void* dst, const float* src, std::size_t size, void* stream);
