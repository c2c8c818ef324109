#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "rival.hpp"

namespace {

/// It starts empty, as the other pools do.
auto* const pool = new rmm::mr::pool_memory_resource(rmm::mr::cuda_memory_resource(), 0);

}  // namespace

void* rival_allocate(std::size_t bytes, void* stream) {
  return pool->allocate(static_cast<cudaStream_t>(stream), bytes, 256);
}

void rival_deallocate(void* data, std::size_t bytes, void* stream) {
  pool->deallocate(static_cast<cudaStream_t>(stream), data, bytes, 256);
}

std::size_t rival_reserved_bytes() { return pool->pool_size(); }
