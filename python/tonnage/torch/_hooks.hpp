// What the extension module offers to _allocator.cpp, which may be built by another compiler. The
// functions run in any thread, with or without the GIL, and throw std::exception.
#pragma once

#include <array>
#include <cstddef>

namespace tonnage::python {

struct TorchHooks {
  using Message = std::array<char, 512>;

  /// Null, with the reason in `lack`, if there is too little memory. `graphs` may be null.
  void* (*allocate)(std::size_t bytes, int device, void* stream, void* graphs, Message& lack);
  void (*allocate_at)(void* data, std::size_t bytes, void* graphs);
  void (*free)(void* data, std::size_t bytes, int device, void* stream) noexcept;
  void (*record_stream)(void* data, int device, void* stream);
  void (*copy_between)(void* dst, int dst_device, const void* src, int src_device,
                       std::size_t bytes, void* stream);
  void (*empty_cache)();

  /// A pool for graphs that share their memory.
  void* (*new_graphs)(int device);
  void (*drop_graphs)(void* graphs);

  std::size_t (*reserved_bytes)(int device);
  /// About the largest block that could be had now.
  std::size_t (*available_bytes)(int device);
  /// SIZE_MAX stands for none.
  std::size_t (*limit)(int device);
  void (*set_limit)(int device, std::size_t bytes);
};

}  // namespace tonnage::python
