#include <algorithm>
#include <tonnage/interop/sizes.hpp>

#include "cuda/element.cuh"
#include "cuda/kernels.hpp"
#include "cuda/watch.cuh"

namespace tonnage::cuda {
namespace {

constexpr unsigned block_threads = 256;
/// Each thread has this many loads in flight before it uses the first.
constexpr unsigned packs_per_thread = 2;
constexpr unsigned tile_packs = block_threads * packs_per_thread;
/// The wider side moves 16 bytes at a time, which is the most that one instruction can.
constexpr std::size_t pack_bytes = 16;
template <class To, class From>
constexpr std::size_t pack_size = pack_bytes / std::max(sizeof(To), sizeof(From));

template <class T, std::size_t Count>
struct alignas(sizeof(T) * Count) Pack {
  T items[Count];
};

template <std::size_t Bytes>
struct WordOf {
  using Type = detail::Bits<Bytes>;
};
template <>
struct WordOf<16> {
  using Type = uint4;
};

/// Moves a pack as one word, whatever its items are.
template <class P>
__device__ __forceinline__ P load_whole(const void* from) {
  const auto word = *static_cast<const typename WordOf<sizeof(P)>::Type*>(from);
  P pack;
  memcpy(&pack, &word, sizeof(P));
  return pack;
}

template <class P>
__device__ __forceinline__ auto as_word(const P& pack) {
  typename WordOf<sizeof(P)>::Type word;
  memcpy(&word, &pack, sizeof(P));
  return word;
}

/// A conversion, cut into `head` single elements, whole tiles, and the single elements left.
struct Job {
  void* dst;
  const void* src;
  std::size_t size;
  std::size_t head;
  std::size_t tiles;
  /// Whether the side's packs are aligned. Both can be only if their offsets agree.
  bool dst_aligned;
  bool src_aligned;
  /// For a kernel that watches for losses.
  detail::ConversionLosses* losses;
};

/// Converts one element, and adds to `seen` if the kernel watches for losses.
template <class To, bool Watched, class From>
__device__ __forceinline__ To convert_seeing(From x, unsigned& seen) {
  if constexpr (Watched) {
    seen |= watch<To>(x);
  }
  return convert<To>(x);
}

template <class To, class From, bool Watched>
__device__ __forceinline__ void convert_tile(const Job& job, std::size_t tile, unsigned& seen) {
  constexpr std::size_t count = pack_size<To, From>;
  constexpr std::size_t stride = block_threads * count;
  const std::size_t first = job.head + (tile * tile_packs + threadIdx.x) * count;
  const From* const src = static_cast<const From*>(job.src) + first;
  To* const dst = static_cast<To*>(job.dst) + first;

  using Word = typename WordOf<sizeof(From) * count>::Type;
  Word in[packs_per_thread];
  if (job.src_aligned) {
#pragma unroll
    for (unsigned pack = 0; pack < packs_per_thread; ++pack) {
      in[pack] = *reinterpret_cast<const Word*>(src + pack * stride);
    }
  } else {
#pragma unroll
    for (unsigned pack = 0; pack < packs_per_thread; ++pack) {
      Pack<From, count> gathered;
#pragma unroll
      for (std::size_t item = 0; item < count; ++item) {
        gathered.items[item] = src[pack * stride + item];
      }
      in[pack] = as_word(gathered);
    }
  }
#pragma unroll
  for (unsigned pack = 0; pack < packs_per_thread; ++pack) {
    const auto values = load_whole<Pack<From, count>>(&in[pack]);
    Pack<To, count> out;
#pragma unroll
    for (std::size_t item = 0; item < count; ++item) {
      out.items[item] = convert_seeing<To, Watched>(values.items[item], seen);
    }
    // Only a complex destination can be left misaligned by the head.
    if (!is_complex<To> || job.dst_aligned) {
      // The compiler would split some plain stores, and parts of a sector cost as much as all of
      // it.
      __stwb(reinterpret_cast<decltype(as_word(out))*>(dst + pack * stride), as_word(out));
    } else {
#pragma unroll
      for (std::size_t item = 0; item < count; ++item) {
        dst[pack * stride + item] = out.items[item];
      }
    }
  }
}

template <class To, class From, bool Watched>
__global__ void __launch_bounds__(block_threads) convert_kernel(const Job job) {
  constexpr std::size_t count = pack_size<To, From>;
  unsigned seen = 0;
#pragma unroll 1
  for (std::size_t tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
    convert_tile<To, From, Watched>(job, tile, seen);
  }
  const std::size_t tiled = job.tiles * tile_packs * count;
#pragma unroll 1
  for (std::size_t single = std::size_t{blockIdx.x} * block_threads + threadIdx.x;
       single < job.size - tiled; single += std::size_t{gridDim.x} * block_threads) {
    const std::size_t index = single < job.head ? single : single + tiled;
    static_cast<To*>(job.dst)[index] =
        convert_seeing<To, Watched>(static_cast<const From*>(job.src)[index], seen);
  }
  if constexpr (Watched) {
    note(seen, job.losses);
  }
}

template <class To, class From>
struct Kernel {
  static constexpr void (*value)(Job) = &convert_kernel<OnGpu<To>, OnGpu<From>, false>;
};

/// The plain kernel, for a pair that can lose nothing.
template <class To, class From>
struct WatchedKernel {
  static constexpr void (*value)(Job) =
      &convert_kernel<OnGpu<To>, OnGpu<From>, detail::CanLose<To, From>::value>;
};

constexpr auto kernels = detail::pair_table<Kernel>();
constexpr auto watched_kernels = detail::pair_table<WatchedKernel>();

}  // namespace

cudaError_t load_convert_kernels() {
  const cudaError_t status = load_each(kernels);
  return status != cudaSuccess ? status : load_each(watched_kernels);
}

cudaError_t launch_convert(const detail::Move& move, cudaStream_t stream) {
  const std::size_t dst_size = element_size(move.dst.dtype);
  const std::size_t src_size = element_size(move.src.dtype);
  const std::size_t count = pack_bytes / std::max(dst_size, src_size);

  Job job{detail::pointer_to(move.dst.start), detail::pointer_to(move.src.start), move.size()};
  job.losses = move.losses;
  // Tiles start on a cache line of the destination, so that no store covers part of a sector.
  job.head = std::min(job.size, (0 - detail::address(job.dst)) % 128 / dst_size);
  job.tiles = (job.size - job.head) / (tile_packs * count);
  job.dst_aligned = (detail::address(job.dst) + job.head * dst_size) % (count * dst_size) == 0;
  job.src_aligned = (detail::address(job.src) + job.head * src_size) % (count * src_size) == 0;

  const std::size_t singles = job.size - job.tiles * tile_packs * count;
  const std::size_t blocks =
      std::min(std::max(job.tiles, detail::divide_up(singles, block_threads)), max_blocks(move));
  void* arguments[] = {&job};
  const auto& table = move.losses != nullptr ? watched_kernels : kernels;
  return cudaLaunchKernel(table[detail::pair_index(move.dst.dtype, move.src.dtype)],
                          static_cast<unsigned>(blocks), block_threads, arguments, 0, stream);
}

}  // namespace tonnage::cuda
