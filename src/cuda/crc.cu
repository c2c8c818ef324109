#include <array>

#include "cuda/crc_lanes.hpp"
#include "cuda/kernels.hpp"

namespace tonnage::cuda {
namespace {

/// A block takes one tile. The tiles lie across the link, so only one thread reads and writes them.
__global__ void __launch_bounds__(crc_lanes) crc_kernel(detail::CrcTile* const tiles) {
  __shared__ std::uint32_t table[crc_table_size];
  __shared__ const std::byte* data;
  __shared__ std::uint32_t size;
  __shared__ std::uint32_t lanes;
  if (threadIdx.x == 0) {
    data = tiles[blockIdx.x].data;
    size = tiles[blockIdx.x].size;
    lanes = 0;
  }
  for (std::uint32_t index = threadIdx.x; index < crc_table_size; index += crc_lanes) {
    table[index] = crc_table_entry(index);
  }
  __syncthreads();
  const CrcRange range(data, size);
  atomicXor(&lanes, range.of_lane(threadIdx.x, table));
  __syncthreads();
  if (threadIdx.x == 0) {
    tiles[blockIdx.x].crc = range.finish(lanes);
  }
}

}  // namespace

cudaError_t load_crc_kernel() { return load_each(std::array{crc_kernel}); }

cudaError_t launch_crc(std::span<detail::CrcTile> tiles, cudaStream_t stream) {
  detail::CrcTile* first = tiles.data();
  void* arguments[] = {&first};
  return cudaLaunchKernel(crc_kernel, static_cast<unsigned>(tiles.size()), crc_lanes, arguments, 0,
                          stream);
}

}  // namespace tonnage::cuda
