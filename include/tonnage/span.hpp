#pragma once

#include <cstddef>
#include <tonnage/device.hpp>
#include <tonnage/dtype.hpp>
#include <tonnage/export.hpp>

namespace tonnage {

/// Elements in the caller's own memory, which the caller keeps alive until queued work ends.
/// A span of a const pointer can be read but not written.
class TONNAGE_API Span {
 public:
  /// Throws ValueError if `data` is null or misaligned for the dtype, or if the size overflows.
  Span(void* data, std::size_t size, DType dtype, Device device = Device::cpu());
  Span(const void* data, std::size_t size, DType dtype, Device device = Device::cpu());

  template <Element T>
  Span(T* data, std::size_t size, Device device = Device::cpu())
      : Span(data, size, dtype_of<T>, device) {}

  const void* data() const noexcept { return data_; }
  /// Throws ValueError for a read-only span.
  void* writable_data() const;
  std::size_t size() const noexcept { return size_; }
  std::size_t nbytes() const noexcept { return size_ * element_size(dtype_); }
  DType dtype() const noexcept { return dtype_; }
  Device device() const noexcept { return device_; }

  /// Throws IndexError if the range is not inside this span.
  Span subspan(std::size_t offset, std::size_t size) const;

 private:
  const void* data_;
  std::size_t size_;
  DType dtype_;
  Device device_;
  bool writable_ = false;
};

}  // namespace tonnage
