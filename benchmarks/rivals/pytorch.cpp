#include <c10/cuda/CUDACachingAllocator.h>

#include "rival.hpp"

namespace caching = c10::cuda::CUDACachingAllocator;

[[maybe_unused]] static const bool started = (caching::init(c10::cuda::device_count()), true);

void* rival_allocate(std::size_t bytes, void* stream) {
  return caching::raw_alloc_with_stream(bytes, static_cast<cudaStream_t>(stream));
}

void rival_deallocate(void* data, std::size_t /*bytes*/, void* /*stream*/) {
  caching::raw_delete(data);
}

std::size_t rival_reserved_bytes() { return caching::getDeviceStats(0).reserved_bytes[0].current; }
