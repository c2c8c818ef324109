// The kernels that take tiles through shared memory: one for a move of any layout, which
// cuda/permute_plan.hpp explains, and one for a list of small contiguous moves. Only the short
// middle step, which they share, is compiled for each pair of dtypes.
#include <algorithm>
#include <array>
#include <cstring>
#include <tonnage/interop/sizes.hpp>

#include "core/tiles.hpp"
#include "cuda/element.cuh"
#include "cuda/kernels.hpp"
#include "cuda/permute_plan.hpp"
#include "cuda/tile.cuh"
#include "cuda/watch.cuh"

namespace tonnage::cuda {

extern __shared__ __align__(16) std::byte shared_bytes[];

namespace {

using detail::Move;

/// The two dtypes of a move, and their sizes.
struct Kinds {
  Kinds() = default;
  explicit Kinds(const Move& move)
      : to(static_cast<std::uint8_t>(move.dst.dtype)),
        from(static_cast<std::uint8_t>(move.src.dtype)),
        to_size(static_cast<std::uint8_t>(element_size(move.dst.dtype))),
        from_size(static_cast<std::uint8_t>(element_size(move.src.dtype))) {}

  /// The elements in a whole tile.
  __host__ __device__ unsigned tile_size() const {
    return tile_bytes / (to_size > from_size ? to_size : from_size);
  }

  std::uint8_t to;
  std::uint8_t from;
  std::uint8_t to_size;
  std::uint8_t from_size;
};

/// Divides, and leaves the quotient in `number`.
__device__ __forceinline__ unsigned take_remainder(unsigned& number, const Divisor& by) {
  const unsigned quotient = (__umulhi(number, by.magic) + number) >> by.shift;
  const unsigned remainder = number - quotient * by.value;
  number = quotient;
  return remainder;
}

/// Calls `visit` with a null pointer to the element type in a row of the table.
template <unsigned First = 0, unsigned End = detail::dtype_count, class Visit>
__device__ __forceinline__ void with_type(unsigned row, const Visit& visit) {
  if constexpr (constexpr unsigned middle = (First + End) / 2; middle == First) {
    visit(static_cast<OnGpu<detail::ElementAt<First>>*>(nullptr));
  } else {
    row < middle ? with_type<First, middle>(row, visit) : with_type<middle, End>(row, visit);
  }
}

/// The elements that one thread converts, in shared memory.
struct Walk {
  const std::byte* in;
  const std::byte* in_end;
  unsigned in_step;
  std::byte* out;
  unsigned out_step;
};

/// The walk isn't empty. Returns the bits of `detail::Seen` if it `watches`.
__device__ __forceinline__ unsigned convert_shared(Kinds kinds, Walk walk, bool watches) {
  unsigned seen = 0;
  with_type(kinds.to, [&]<class To>(To*) {
    with_type(kinds.from, [&]<class From>(From*) {
#pragma unroll 1
      do {
        const From value = *reinterpret_cast<const From*>(walk.in);
        *reinterpret_cast<To*>(walk.out) = convert<To>(value);
        if constexpr (Bounds<To, From>::can_lose) {
          seen |= watches ? watch<To>(value) : 0;
        }
        walk.in += walk.in_step;
        walk.out += walk.out_step;
      } while (walk.in < walk.in_end);
    });
  });
  return seen;
}

/// Where one tile of a permuting move lies.
struct TilePlace {
  std::byte* dst;
  std::byte* src;
  std::size_t first_row;  // On the move's first axis.
  /// The `edge_bit` of each axis on which it is the last.
  unsigned edges;
};

__device__ __forceinline__ TilePlace place_of(const PermutePlan& plan, unsigned tile) {
  TilePlace place{plan.dst.data, plan.src.data};
#pragma unroll 1
  for (unsigned at = plan.axis_count; at-- > 0;) {
    const GridAxis& axis = plan.axes[at];
    const unsigned index = take_remainder(tile, axis.tiles);
    place.dst += index * axis.dst_step;
    place.src += index * axis.src_step;
    place.first_row = std::size_t{index} * axis.tile_length;
    place.edges |= index + 1 == axis.tiles.value ? axis.edge_bit : 0;
  }
  return place;
}

/// Where a strand starts.
struct Strand {
  std::ptrdiff_t far = 0;
  unsigned near = 0;
  /// On the last level.
  unsigned last_index = 0;
  /// The indices from there to the tile's edge, on the level that it goes along.
  unsigned span = 0;
};

/// Calls `visit` for each of this thread's strands that starts within the tile.
template <unsigned Count, class Visit>
__device__ __forceinline__ void for_each_strand(const Strands<Count>& strands, unsigned edges,
                                                const Visit& visit) {
#pragma unroll 1
  for (unsigned number = threadIdx.x; number < strands.count; number += tile_threads) {
    Strand strand;
    unsigned rest = number;
    bool is_inside = true;
#pragma unroll
    for (unsigned at = 0; at < Count; ++at) {
      const Level& level = strands.levels[at];
      const unsigned index = at + 1 < Count ? take_remainder(rest, level.starts) : rest;
      const unsigned length = (edges & level.edge_bit) != 0 ? level.edge_length : level.length;
      is_inside &= index < length;
      strand.far += index * level.far_stride;
      strand.near += index * level.near_stride;
      strand.last_index = index;
      strand.span = at == strands.along ? length - index : strand.span;
    }
    if (is_inside) {
      visit(strand);
    }
  }
}

/// Several of a thread's reads precede its writes, so that they are in flight together.
template <Way way, class Word>
__device__ __forceinline__ void move_strand(const Strands<tile_axes + 1>& strands,
                                            std::byte* global, std::byte* shared, unsigned span) {
  constexpr unsigned in_flight = way == Way::load ? 4 : 1;
#pragma unroll 1
  for (unsigned done = 0; done < span; done += in_flight * strands.step) {
    Word words[in_flight]{};
#pragma unroll
    for (unsigned word = 0; word < in_flight; ++word, global += strands.far_step) {
      if (way == Way::store) {
        *reinterpret_cast<Word*>(global) = *reinterpret_cast<const Word*>(shared);
      } else if (done + word * strands.step < span) {
        words[word] = *reinterpret_cast<const Word*>(global);
      }
    }
#pragma unroll
    for (unsigned word = 0; word < in_flight; ++word, shared += strands.near_step) {
      if (way == Way::load && done + word * strands.step < span) {
        *reinterpret_cast<Word*>(shared) = words[word];
      }
    }
  }
}

template <Way way>
__device__ __forceinline__ void move_side(const TileSide& side, std::byte* global,
                                          const TilePlace& place, std::byte* buffer) {
  for_each_strand(side.words, place.edges, [&](Strand strand) {
    if (side.rows != nullptr) {
      strand.far += side.rows[place.first_row + strand.last_index] * side.row_stride;
    }
    const auto move_in = [&]<class Word>(Word /*type*/) {
      move_strand<way, Word>(side.words, global + strand.far, buffer + strand.near, strand.span);
    };
    side.word_bytes == 16  ? move_in(uint4{})
    : side.word_bytes == 8 ? move_in(std::uint64_t{})
    : side.word_bytes == 4 ? move_in(std::uint32_t{})
    : side.word_bytes == 2 ? move_in(std::uint16_t{})
                           : move_in(std::uint8_t{});
  });
}

/// From the first buffer to `out`.
__device__ __forceinline__ unsigned turn_tile(const Strands<tile_axes>& turn, Kinds kinds,
                                              unsigned edges, std::byte* out, bool watches) {
  unsigned seen = 0;
  const auto in_stride = static_cast<unsigned>(turn.levels[turn.along].far_stride);
  for_each_strand(turn, edges, [&](const Strand& strand) {
    const std::byte* const in = shared_bytes + strand.far;
    seen |= convert_shared(kinds,
                           {in, in + strand.span * in_stride, static_cast<unsigned>(turn.far_step),
                            out + strand.near, turn.near_step},
                           watches);
  });
  return seen;
}

__global__ void __launch_bounds__(tile_threads, 6)
    permute_kernel(const __grid_constant__ PermutePlan plan, const Kinds kinds,
                   detail::ConversionLosses* const losses) {
  std::byte* const out = shared_bytes + (plan.turns ? plan.src.shared_bytes : 0);
  unsigned seen = 0;
#pragma unroll 1
  for (unsigned tile = blockIdx.x; tile < plan.tiles; tile += gridDim.x) {
    const TilePlace place = place_of(plan, tile);
    move_side<Way::load>(plan.src, place.src, place, shared_bytes);
    __syncthreads();
    if (plan.turns) {
      seen |= turn_tile(plan.turn, kinds, place.edges, out, losses != nullptr);
      __syncthreads();
    }
    move_side<Way::store>(plan.dst, place.dst, place, out);
    if (!plan.turns) {  // Otherwise the next tile goes to the other buffer.
      __syncthreads();
    }
  }
  if (losses != nullptr) {
    note(seen, losses);
  }
}

/// Contiguous elements, at any alignment.
__device__ __noinline__ void copy_run(Kinds kinds, std::byte* dst, std::byte* src, unsigned size,
                                      detail::ConversionLosses* losses) {
  const Tile to{dst, size * kinds.to_size, size * kinds.to_size};
  const Tile from{src, size * kinds.from_size, size * kinds.from_size};
  std::byte* const in = shared_bytes + from.shift();
  std::byte* out = in;
  move_tile<Way::load>(from, in);
  __syncthreads();
  if (kinds.to != kinds.from || to.shift() != from.shift()) {
    out = shared_bytes + sizeof(TileBuffer) + to.shift();
    const Walk walk{in + threadIdx.x * kinds.from_size, in + size * kinds.from_size,
                    tile_threads * kinds.from_size, out + threadIdx.x * kinds.to_size,
                    tile_threads * kinds.to_size};
    const unsigned seen = threadIdx.x < size ? convert_shared(kinds, walk, losses != nullptr) : 0;
    losses != nullptr ? note(seen, losses) : __syncthreads();
  }
  move_tile<Way::store>(to, out);
  __syncthreads();
}

/// The list travels as the kernel's argument, so it needs no memory that outlives the call, and a
/// CUDA graph can hold it.
template <bool Watched>
struct MoveList {
  static constexpr unsigned capacity = Watched ? 119 : 156;

  struct Item {
    std::byte* dst;
    std::byte* src;
    unsigned size;
    Kinds kinds;
  } items[capacity];
  detail::ConversionLosses* losses[Watched ? capacity : 1];
  std::uint16_t first_tiles[capacity];
  unsigned count;
  unsigned tiles;
};
static_assert(sizeof(MoveList<false>) <= 4096 && sizeof(MoveList<true>) <= 4096);
static_assert(MoveList<false>::capacity * (detail::max_listed_bytes / tile_bytes) <= UINT16_MAX);

template <bool Watched>
__global__ void __launch_bounds__(tile_threads)
    list_kernel(const __grid_constant__ MoveList<Watched> list) {
  for (unsigned tile = blockIdx.x; tile < list.tiles; tile += gridDim.x) {
    unsigned index = 0;
    for (unsigned step = 128; step != 0; step /= 2) {
      index += index + step < list.count && list.first_tiles[index + step] <= tile ? step : 0;
    }
    const auto [dst, src, size, kinds] = list.items[index];
    const unsigned first = (tile - list.first_tiles[index]) * kinds.tile_size();
    copy_run(kinds, dst + first * kinds.to_size, src + first * kinds.from_size,
             min(kinds.tile_size(), size - first), Watched ? list.losses[index] : nullptr);
  }
}

template <bool Watched>
cudaError_t launch_lists(std::span<const Move> moves, cudaStream_t stream) {
  cudaError_t status = cudaSuccess;
  for (std::size_t done = 0; done < moves.size() && status == cudaSuccess;) {
    MoveList<Watched> list{};
    std::size_t blocks = 0;
    for (; list.count < MoveList<Watched>::capacity && done < moves.size(); ++list.count, ++done) {
      const Move& move = moves[done];
      const Kinds kinds(move);
      list.items[list.count] = {detail::pointer_to(move.dst.start),
                                detail::pointer_to(move.src.start),
                                static_cast<unsigned>(move.size()), kinds};
      if constexpr (Watched) {
        list.losses[list.count] = move.losses;
      }
      list.first_tiles[list.count] = static_cast<std::uint16_t>(list.tiles);
      list.tiles += static_cast<unsigned>(detail::divide_up(move.size(), kinds.tile_size()));
      blocks = std::max(blocks, max_blocks(move));
    }
    void* arguments[] = {&list};
    status = cudaLaunchKernel(list_kernel<Watched>,
                              static_cast<unsigned>(std::min<std::size_t>(blocks, list.tiles)),
                              tile_threads, arguments, 2 * sizeof(TileBuffer), stream);
  }
  return status;
}

}  // namespace

cudaError_t load_permute_kernels() {
  return load_each(std::array{entry_of(permute_kernel), entry_of(list_kernel<false>),
                              entry_of(list_kernel<true>)});
}

cudaError_t launch_permute(const Move& move, cudaStream_t stream) {
  constexpr std::size_t most_elements = std::size_t{1} << 30;  // And so tiles.
  if (move.axes.size() > launch_axes || move.size() > most_elements) {
    const detail::Grid parts(move, {.elements = most_elements, .axes = launch_axes - 1});
    cudaError_t status = cudaSuccess;
    for (std::size_t part = 0; part < parts.count() && status == cudaSuccess; ++part) {
      status = launch_permute(parts.tile(move, part), stream);
    }
    return status;
  }
  PermutePlan plan = plan_permute(move);
  Kinds kinds(move);
  detail::ConversionLosses* losses = move.losses;
  void* arguments[] = {&plan, &kinds, &losses};
  const bool is_upload = move.dst.device.is_cuda() && !move.src.device.is_cuda();
  const std::size_t most = is_upload ? max_upload_blocks(move.src_bytes(), 16) : max_blocks(move);
  return cudaLaunchKernel(
      permute_kernel, static_cast<unsigned>(std::min<std::size_t>(plan.tiles, most)), tile_threads,
      arguments, plan.src.shared_bytes + (plan.turns ? plan.dst.shared_bytes : 0), stream);
}

cudaError_t launch_list(std::span<const Move> moves, cudaStream_t stream) {
  const auto is_watched = [](const Move& move) { return move.losses != nullptr; };
  return std::any_of(moves.begin(), moves.end(), is_watched) ? launch_lists<true>(moves, stream)
                                                             : launch_lists<false>(moves, stream);
}

}  // namespace tonnage::cuda
