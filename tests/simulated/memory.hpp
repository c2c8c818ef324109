// A simulated GPU's memory. Its addresses fault on the host, and its bytes lie elsewhere.
#pragma once

#include <cstddef>
#include <map>
#include <tonnage/span.hpp>

namespace tonnage::simulated {

/// Breaking one of CUDA's rules fails the running test.
class Memory {
 public:
  /// Null if the device is full.
  void* allocate(std::size_t bytes, int device);
  void deallocate(void* data);
  void pin(void* data, std::size_t bytes);
  void unpin(void* data);

  /// The bytes behind a span, as the GPU reaches them now.
  Span backing(const Span& span) const;

  std::size_t used_bytes(int device) const;
  std::size_t pinned_bytes() const;

  std::size_t capacity = std::size_t{16} << 30;

 private:
  struct Range {
    std::size_t bytes;
    Device device;
    std::byte* backing;
  };

  std::size_t bytes_on(Device device) const;

  std::map<const std::byte*, Range, std::greater<>> ranges_;
};

}  // namespace tonnage::simulated
