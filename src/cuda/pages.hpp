// CUDA's virtual memory management. `Backend` describes each call.
#pragma once

#include <cstddef>
#include <vector>

namespace tonnage::cuda {

bool maps_pages(int device);
void* reserve(std::size_t bytes, int device);
void unreserve(void* data, std::size_t bytes, int device);
bool map(void* data, std::size_t bytes, int device);
int map_shareable(void* data, std::size_t bytes, int device);
bool map_shared(void* data, std::size_t bytes, int descriptor, int device);
void unmap(void* data, std::size_t bytes, int device);

/// Mapped pages need it said for each mapping.
void open_to_peer(int device, int peer);
/// The GPUs that `open_to_peer` has been called for.
std::vector<int> peers_of(int device);

}  // namespace tonnage::cuda
