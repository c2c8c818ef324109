// CUDA's virtual memory management. `Backend` describes each call.
#pragma once

#include <cstddef>
#include <vector>

#include "core/backend.hpp"

namespace tonnage::cuda {

class PagedBackend : public detail::Backend {
 public:
  bool maps_pages(int device) final;
  void* reserve(std::size_t bytes, int device) final;
  void unreserve(void* data, std::size_t bytes, int device) final;
  bool map(void* data, std::size_t bytes, int device) final;
  int map_shareable(void* data, std::size_t bytes, int device) final;
  bool map_shared(void* data, std::size_t bytes, int descriptor, int device) final;
  void unmap(void* data, std::size_t bytes, int device) final;
  /// Mapped pages need it said for each mapping.
  void open_to_peer(int device, int peer) final;
};

/// The GPUs that `open_to_peer` has been called for.
std::vector<int> peers_of(int device);

}  // namespace tonnage::cuda
