// What a rival allocator's adapter exports. Streams are `cudaStream_t`s on GPU 0.
#pragma once

#include <cstddef>

extern "C" {
void* rival_allocate(std::size_t bytes, void* stream);
void rival_deallocate(void* data, std::size_t bytes, void* stream);
std::size_t rival_reserved_bytes();
}
