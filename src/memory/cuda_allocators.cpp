#include <fmt/format.h>

#include <tonnage/allocation.hpp>
#include <tonnage/allocator.hpp>
#include <tonnage/error.hpp>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/tenant.hpp>
#include <tonnage/interop/text.hpp>
#include <tonnage/interop/tools.hpp>
#include <tonnage/pool.hpp>

#include "core/stream_state.hpp"
#include "memory/deferred.hpp"

namespace tonnage {
namespace {

using detail::backend;
using detail::Fence;
using detail::format_bytes;
using detail::Heap;

class CudaAllocator final : public Allocator {
 public:
  // Stream::legacy refuses a device that is not a GPU.
  CudaAllocator(Heap heap, Device device) : heap_(heap), legacy_(Stream::legacy(device)) {}

  Device device() const override { return legacy_.device(); }

  void* allocate(std::size_t bytes, const Stream& stream) override {
    detail::StreamRef order = detail::native(legacy_);
    if (heap_ == Heap::ordered) {
      // The graph would own the memory, and free it under the caller.
      detail::refuse_capture(stream ? stream : legacy_,
                             "an allocation by cuda_malloc_async_allocator");
      order.handle = stream ? detail::native(stream).handle : order.handle;
    }
    void* data = backend().allocate(heap_, detail::checked_bytes(bytes), order);
    if (data == nullptr) {
      detail::trim_pools(device());  // That also frees what waited for queued work.
      data = backend().allocate(heap_, bytes, order);
    }
    if (data == nullptr) {
      throw OutOfMemoryError(fmt::format("{}: can't allocate {}: {} free of {}", device().name(),
                                         format_bytes(bytes),
                                         format_bytes(backend().free_bytes(order.device)),
                                         format_bytes(backend().info(order.device).memory_bytes)));
    }
    return data;
  }

  void deallocate(void* data, std::size_t /*bytes*/, const Stream& given) noexcept override {
    detail::attempt([&] {
      const Stream& stream = given ? given : legacy_;
      detail::Backend& gpus =
          backend();  // Throws after a fork, when the lock may be held for good.
      const detail::StreamState& state = detail::state_of(stream);
      std::unique_lock lock(state.mutex);
      const bool captured = state.accepts_work() && state.capturing();
      if (state.accepts_work() && !captured) {
        if (heap_ != Heap::ordered) {
          lock.unlock();  // The other heaps ignore the stream, and wait for the whole GPU.
        }
        gpus.deallocate(heap_, data, state.ref);
        return;
      }
      lock.unlock();
      memory::release_after({Fence(stream), captured ? Fence::of_graph(stream) : Fence()},
                            [heap = heap_, data, order = detail::native(legacy_)] {
                              backend().deallocate(heap, data, order);
                            });
    });
  }

 private:
  Heap heap_;
  Stream legacy_;
};

}  // namespace

void* detail::allocate_on_gpu(Allocator* allocator, std::size_t bytes, const Stream& stream) {
  if (allocator == nullptr) {
    return cuda_malloc_allocator(stream ? stream.device() : Device::cuda())
        ->allocate(bytes, stream);
  }
  if (!allocator->device().is_cuda()) {
    throw ValueError(fmt::format("an Allocation lies on a GPU, but its allocator is for {}",
                                 allocator->device().name()));
  }
  return unless_null(allocator->allocate(bytes, stream), bytes, *allocator);
}

void detail::cuda_free(void* data) noexcept {
  attempt([&] { CudaAllocator(Heap::plain, device_of(data)).deallocate(data, 0, {}); });
}

std::shared_ptr<Allocator> cuda_malloc_allocator(Device device) {
  return std::make_shared<CudaAllocator>(Heap::plain, device);
}

std::shared_ptr<Allocator> cuda_malloc_async_allocator(Device device) {
  return std::make_shared<CudaAllocator>(Heap::ordered, device);
}

std::shared_ptr<Allocator> cuda_managed_allocator(Device device) {
  return std::make_shared<CudaAllocator>(Heap::managed, device);
}

}  // namespace tonnage
