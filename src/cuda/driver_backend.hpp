// The calls of `Backend` that need CUDA's driver API, and not only its runtime.
#pragma once

#include "core/backend.hpp"

namespace tonnage::cuda {

class DriverBackend : public detail::Backend {
 public:
  // Virtual memory management, in pages.cpp.
  bool maps_pages(int device) final;
  void* reserve(std::size_t bytes, int device) final;
  void unreserve(void* data, std::size_t bytes, int device) final;
  bool map(void* data, std::size_t bytes, int device) final;
  int map_shareable(void* data, std::size_t bytes, int device) final;
  bool map_shared(void* data, std::size_t bytes, int descriptor, int device) final;
  void unmap(void* data, std::size_t bytes, int device) final;
  /// Mapped pages need it said for each mapping.
  void open_to_peer(int device, int peer) final;
  void synchronize_all(int device) final;

  // Graph capture, in capture.cpp.
  bool capturing(detail::StreamRef stream) final;
  std::weak_ptr<const void> graph_token(detail::StreamRef stream) final;
};

}  // namespace tonnage::cuda
