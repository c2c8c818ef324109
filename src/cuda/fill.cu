#include <algorithm>
#include <bit>

#include "core/fill_pattern.hpp"
#include "core/sizes.hpp"
#include "cuda/kernels.hpp"

namespace tonnage::cuda {
namespace {

constexpr unsigned block_threads = 256;
constexpr unsigned words_per_thread = 2;
constexpr std::size_t tile_words = block_threads * words_per_thread;

/// A fill, cut into `head` bytes, aligned words, and `tail` bytes.
struct Job {
  uint4* words;
  std::size_t count;
  unsigned head;
  unsigned tail;
  uint4 pattern;
};

__device__ unsigned char byte_of(uint4 word, unsigned index) {
  const unsigned part = index < 8 ? (index < 4 ? word.x : word.y) : (index < 12 ? word.z : word.w);
  return static_cast<unsigned char>(part >> (8 * (index % 4)));
}

__global__ void __launch_bounds__(block_threads) fill_kernel(const Job job) {
  for (std::size_t first = blockIdx.x * tile_words + threadIdx.x; first < job.count;
       first += gridDim.x * tile_words) {
#pragma unroll
    for (unsigned word = 0; word < words_per_thread; ++word) {
      if (first + word * block_threads < job.count) {
        job.words[first + word * block_threads] = job.pattern;
      }
    }
  }
  if (blockIdx.x == 0) {
    if (threadIdx.x < job.head) {
      *(reinterpret_cast<unsigned char*>(job.words) - 1 - threadIdx.x) =
          byte_of(job.pattern, 15 - threadIdx.x % 16);
    }
    if (threadIdx.x < job.tail) {
      reinterpret_cast<unsigned char*>(job.words + job.count)[threadIdx.x] =
          byte_of(job.pattern, threadIdx.x);
    }
  }
}

}  // namespace

cudaError_t load_fill_kernel() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, fill_kernel);
}

cudaError_t launch_fill(const Span& dst, const Scalar& value, cudaStream_t stream) {
  auto* const bytes = static_cast<std::byte*>(dst.writable_data());
  const std::size_t head = std::min(dst.nbytes(), (0 - detail::address(bytes)) % 128);
  const std::size_t rest = dst.nbytes() - head;
  Job job{reinterpret_cast<uint4*>(bytes + head), rest / 16, static_cast<unsigned>(head),
          static_cast<unsigned>(rest % 16),
          std::bit_cast<uint4>(detail::fill_pattern(value, head))};
  const std::size_t blocks = std::clamp<std::size_t>(detail::divide_up(job.count, tile_words), 1,
                                                     max_blocks(!dst.device().is_cuda()));
  void* arguments[] = {&job};
  return cudaLaunchKernel(fill_kernel, static_cast<unsigned>(blocks), block_threads, arguments, 0,
                          stream);
}

}  // namespace tonnage::cuda
