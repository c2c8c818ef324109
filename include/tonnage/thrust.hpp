// The one header that needs the CUDA toolkit, and that <tonnage/tonnage.hpp> leaves out.
#pragma once

#include <thrust/device_malloc_allocator.h>

#include <cstdint>
#include <memory>
#include <tonnage/allocator.hpp>
#include <tonnage/error.hpp>
#include <type_traits>
#include <utility>

namespace tonnage {

/// For `thrust::device_vector<T, ThrustAllocator<T>>`, and for algorithms' temporary memory:
/// `thrust::cuda::par(ThrustAllocator<char>(stream)).on(handle)`. The memory belongs to `stream`.
template <class T>
class ThrustAllocator : public thrust::device_malloc_allocator<T> {
 public:
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;
  using is_always_equal = std::false_type;

  template <class U>
  struct rebind {
    using other = ThrustAllocator<U>;
  };

  ThrustAllocator() : ThrustAllocator(Stream()) {}
  explicit ThrustAllocator(const Stream& stream)
      : ThrustAllocator(default_allocator(stream ? stream.device() : Device::cuda()), stream) {}
  explicit ThrustAllocator(std::shared_ptr<Allocator> allocator, Stream stream = {})
      : allocator_(std::move(allocator)), stream_(std::move(stream)) {}
  template <class U>
  ThrustAllocator(const ThrustAllocator<U>& other)
      : ThrustAllocator(other.allocator(), other.stream()) {}

  // A move is a copy, because containers go on using the allocator that they moved from.
  ThrustAllocator(const ThrustAllocator&) = default;
  ThrustAllocator& operator=(const ThrustAllocator&) = default;

  thrust::device_ptr<T> allocate(std::size_t size) {
    if (size > PTRDIFF_MAX / sizeof(T)) {
      throw ValueError("a Thrust allocation overflows the limit of 2^63 - 1 bytes");
    }
    void* const data = size == 0 ? nullptr : allocator_->allocate(size * sizeof(T), stream_);
    return thrust::device_ptr<T>(static_cast<T*>(data));
  }

  void deallocate(thrust::device_ptr<T> data, std::size_t size) noexcept {
    if (size != 0) {
      allocator_->deallocate(data.get(), size * sizeof(T), stream_);
    }
  }

  const std::shared_ptr<Allocator>& allocator() const noexcept { return allocator_; }
  const Stream& stream() const noexcept { return stream_; }

  bool operator==(const ThrustAllocator& other) const noexcept {
    return allocator_ == other.allocator_ && stream_ == other.stream_;
  }
  bool operator!=(const ThrustAllocator& other) const noexcept { return !(*this == other); }

 private:
  std::shared_ptr<Allocator> allocator_;
  Stream stream_;
};

}  // namespace tonnage
