#include <fmt/format.h>

#include <tonnage/allocation.hpp>

#include "core/cleanup.hpp"

namespace tonnage::detail {

void* allocate_on_gpu(Allocator* allocator, std::size_t bytes, const Stream& stream) {
  if (allocator == nullptr) {
    return cuda_malloc_allocator(stream ? stream.device() : Device::cuda())
        ->allocate(bytes, stream);
  }
  if (!allocator->device().is_cuda()) {
    throw ValueError(fmt::format("an Allocation lies on a GPU, but its allocator is for {}",
                                 allocator->device().name()));
  }
  void* const data = allocator->allocate(bytes, stream);
  if (data == nullptr) {
    throw OutOfMemoryError(
        fmt::format("{}: the allocator gave null for {} bytes", allocator->device().name(), bytes));
  }
  return data;
}

void cuda_free(void* data) noexcept {
  attempt([&] { cuda_malloc_allocator(device_of(data))->deallocate(data, 0, {}); });
}

}  // namespace tonnage::detail
