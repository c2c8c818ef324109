// The kernels of lossless bfloat16. A warp takes one block, and shares nothing with other warps.
#include <array>

#include "cuda/kernels.hpp"
#include "encodings/lossless.hpp"

namespace tonnage::cuda {
namespace {

using namespace detail::lossless;

constexpr unsigned warps = 4;
constexpr unsigned threads = warps * lanes;
constexpr unsigned all_lanes = 0xFFFFFFFF;
constexpr unsigned offset_threads = lanes * lanes;

__device__ unsigned lane_index() { return threadIdx.x % lanes; }
__device__ unsigned warp_index() { return threadIdx.x / lanes; }
__device__ std::size_t warp_in_grid() { return std::size_t{blockIdx.x} * warps + warp_index(); }

/// The sum of `value` over the lanes up to this one, and including it.
template <class Count>
__device__ Count running_sum(Count value) {
#pragma unroll
  for (unsigned distance = 1; distance < lanes; distance *= 2) {
    const Count before = __shfl_up_sync(all_lanes, value, distance);
    value += lane_index() >= distance ? before : 0;
  }
  return value;
}

/// Where this lane's escapes start, if the warp's start at `total`, which it advances past them.
__device__ unsigned first_escape(Word codes, unsigned& total) {
  const auto own = static_cast<unsigned>(__popc(escapes_in(codes)));
  const unsigned end = total + running_sum(own);
  total = __shfl_sync(all_lanes, end, lanes - 1);
  return end - own;
}

__device__ Vector load_vector(const void* from) {
  const uint4 bytes = *static_cast<const uint4*>(from);
  return {{bytes.x, bytes.y, bytes.z, bytes.w}};
}

__device__ void store_vector(void* to, const Vector& vector) {
  *static_cast<uint4*>(to) = {vector.words[0], vector.words[1], vector.words[2], vector.words[3]};
}

__device__ Header load_header(const void* from) {
  const Vector bytes = load_vector(from);
  return {{bytes.words[0], bytes.words[1], bytes.words[2]}, bytes.words[3]};
}

/// Loads this lane's units of a block, with zeros for the numbers beyond the tensor's end.
__device__ void load_units(const Source& source, std::size_t block,
                           Vector (&units)[2 * lane_groups]) {
  const std::uint16_t* const numbers = source.numbers + block * block_size;
  const std::size_t left = source.size - block * block_size;
  if (left >= block_size) {
#pragma unroll
    for (unsigned at = 0; at < 2 * lane_groups; ++at) {
      units[at] = load_vector(numbers + first_number(lane_index(), at / 2, at % 2));
    }
    return;
  }
#pragma unroll
  for (unsigned at = 0; at < 2 * lane_groups; ++at) {
    const unsigned first = first_number(lane_index(), at / 2, at % 2);
    units[at] = {};
#pragma unroll
    for (unsigned number = 0; number < unit_size; ++number) {
      if (first + number < static_cast<unsigned>(left)) {
        units[at].words[number / 2] |= Word{numbers[first + number]} << number % 2 * 16;
      }
    }
  }
}

/// Writes each block's header, without its offset.
__global__ void __launch_bounds__(threads) measure_kernel(const Source source) {
  constexpr unsigned lane_exponents = exponent_count / lanes;
  __shared__ Word all_counts[warps][exponent_count];
  const std::size_t block = warp_in_grid();
  if (block >= blocks_for(source.size)) {
    return;
  }
  Word* const counts = all_counts[warp_index()];
  Vector units[2 * lane_groups];
  load_units(source, block, units);
#pragma unroll
  for (unsigned at = 0; at < lane_exponents; ++at) {
    counts[at * lanes + lane_index()] = 0;
  }
  __syncwarp();
#pragma unroll
  for (const Vector& unit : units) {
#pragma unroll
    for (const Word pair : unit.words) {
      atomicAdd(&counts[pair >> 7 & 0xFF], 1U);
      atomicAdd(&counts[pair >> 23 & 0xFF], 1U);
    }
  }
  __syncwarp();
  Word ranks[lane_exponents];
#pragma unroll
  for (unsigned at = 0; at < lane_exponents; ++at) {
    ranks[at] = rank_of(at * lanes + lane_index(), counts[at * lanes + lane_index()]);
  }
  Word taken = 0xFFFFFFFF;
  const Header header = header_of([&] {
    Word greatest = 0;
#pragma unroll
    for (const Word rank : ranks) {
      greatest = rank < taken ? max(greatest, rank) : greatest;
    }
#pragma unroll
    for (unsigned distance = 1; distance < lanes; distance *= 2) {
      greatest = max(greatest, __shfl_xor_sync(all_lanes, greatest, distance));
    }
    return taken = greatest;
  });
  if (lane_index() == 0) {
    source.headers[block] = header;
  }
}

/// Sets the headers' offsets. The grid is one block of threads, and each has a run of headers.
__global__ void __launch_bounds__(offset_threads)
    offset_kernel(const Source source, std::uint64_t* const escape_words) {
  __shared__ std::uint64_t warp_words[lanes];
  const std::size_t blocks = blocks_for(source.size);
  const std::size_t run = (blocks + offset_threads - 1) / offset_threads;
  const std::size_t first = threadIdx.x * run;
  const std::size_t end = first + run < blocks ? first + run : blocks;
  std::uint64_t own = 0;
  for (std::size_t block = first; block < end; ++block) {
    own += source.headers[block].escape_words();
  }
  std::uint64_t offset = running_sum(own);
  if (lane_index() == lanes - 1) {
    warp_words[warp_index()] = offset;
  }
  __syncthreads();
  for (unsigned warp = 0; warp < warp_index(); ++warp) {
    offset += warp_words[warp];
  }
  if (threadIdx.x == offset_threads - 1) {
    *escape_words = offset;
  }
  offset -= own;
  for (std::size_t block = first; block < end; ++block) {
    source.headers[block].offset = static_cast<Word>(offset);
    offset += source.headers[block].escape_words();
  }
}

__global__ void __launch_bounds__(threads) encode_kernel(const Source source, Byte* const dst) {
  __shared__ Exponents all_buffers[warps][2];
  const std::size_t block = warp_in_grid();
  if (block >= blocks_for(source.size)) {
    return;
  }
  Exponents* const buffers = all_buffers[warp_index()];
  const unsigned lane = lane_index();
  const Header header = load_header(source.headers + block);
  Vector units[2 * lane_groups];
  load_units(source, block, units);
  Byte* const fixed = dst + block * fixed_bytes;
#pragma unroll
  for (unsigned group = 0; group < lane_groups; ++group) {
    Vector exponents{};
    Vector mantissas{};
    split(units[2 * group], 0, exponents, mantissas);
    split(units[2 * group + 1], 1, exponents, mantissas);
    buffers[0].groups[lane * lane_groups + group] = exponents;
    store_vector(fixed + mantissas_start(lane, group), mantissas);
  }
  if (lane == 0) {
    reinterpret_cast<Header*>(dst + headers_start(source.size))[block] = header;
  }
  __syncwarp();
  auto* out = reinterpret_cast<Word*>(fixed + block_size);
#pragma unroll
  for (unsigned tier = 0; tier < tier_count; ++tier) {
    const Word groups = tier == 0 ? block_groups : header.words_after(tier - 1);
    Exponents& next = buffers[(tier + 1) % 2];
    unsigned total = 0;
#pragma unroll 1
    for (unsigned group = lane; group - lane < groups; group += lanes) {
      const Vector exponents = buffers[tier % 2].groups[group];
      const Word codes = group < groups ? codes_of(exponents, header.tiers[tier]) : 0;
      unsigned index = first_escape(codes, total);
      if (group < groups) {
        pass_on(exponents, codes, next, index);
        out[group] = codes;
      }
    }
    if (lane < group_size) {
      next.bytes()[total + lane] = padding_after(header, tier);
    }
    __syncwarp();
    out = tier == 0 ? reinterpret_cast<Word*>(dst + encoded_bytes(source.size, header.offset))
                    : out + groups;
  }
#pragma unroll 1
  for (unsigned word = lane; word < header.words_after(tier_count - 1); word += lanes) {
    out[word] = buffers[tier_count % 2].groups[word / 4].words[word % 4];
  }
}

/// Loads the codes of a later tier, whose groups the lanes take in turn.
__device__ void load_codes(const Word* from, Word groups, Word (&codes)[lane_groups]) {
#pragma unroll
  for (unsigned turn = 0; turn < lane_groups; ++turn) {
    const unsigned group = turn * lanes + lane_index();
    codes[turn] = group < groups ? from[group] : 0;
  }
}

/// Gives the exponents that reach a later tier, from its codes and the exponents that escape it.
__device__ void expand_tier(const Word (&codes)[lane_groups], Word groups, Word tier,
                            const Exponents& next, Exponents& exponents) {
  unsigned total = 0;
#pragma unroll
  for (unsigned turn = 0; turn < lane_groups; ++turn) {
    if (turn * lanes >= groups) {
      break;
    }
    unsigned index = first_escape(codes[turn], total);
    exponents.groups[turn * lanes + lane_index()] = exponents_of(codes[turn], tier, next, index);
  }
  __syncwarp();
}

/// A warp takes one piece. All its loads are under way before it decodes anything, and only those
/// of the escapes wait for another, the header's.
__global__ void __launch_bounds__(threads, 8) decode_kernel(const Expansion expansion) {
  __shared__ Exponents all_buffers[warps][2];
  std::size_t row = 0;
  std::size_t index_in_row = warp_in_grid();
  if (expansion.rows != nullptr) {
    row = index_in_row / pieces_in_row(expansion);
    index_in_row -= row * pieces_in_row(expansion);
  }
  const Piece piece = row < expansion.row_count ? piece_of(expansion, row, index_in_row) : Piece{};
  if (piece.begin == piece.end) {
    return;
  }
  Exponents* const buffers = all_buffers[warp_index()];
  const unsigned lane = lane_index();

  const Header header =
      load_header(expansion.encoded + headers_start(expansion.size) + piece.block * sizeof(Header));
  const Byte* const fixed = expansion.encoded + piece.block * fixed_bytes;
  const Vector first_codes = load_vector(fixed + block_size + lane * sizeof(Vector));
  Vector mantissas[lane_groups];
#pragma unroll
  for (unsigned group = 0; group < lane_groups; ++group) {
    mantissas[group] = load_vector(fixed + mantissas_start(lane, group));
  }
  __syncwarp();  // Keeps the compiler from putting these loads off until the header has come.
  const auto* const second = reinterpret_cast<const Word*>(
      expansion.encoded + encoded_bytes(expansion.size, header.offset));
  const Word* const third = second + header.words_after(0);
  const Word* const stored = third + header.words_after(1);
  Word second_codes[lane_groups];
  Word third_codes[lane_groups];
  load_codes(second, header.words_after(0), second_codes);
  load_codes(third, header.words_after(1), third_codes);
#pragma unroll 1
  for (unsigned word = lane; word < header.words_after(2); word += lanes) {
    reinterpret_cast<Word*>(buffers[1].bytes())[word] = stored[word];
  }
  __syncwarp();
  expand_tier(third_codes, header.words_after(1), header.tiers[2], buffers[1], buffers[0]);
  expand_tier(second_codes, header.words_after(0), header.tiers[1], buffers[0], buffers[1]);

  unsigned own = 0;
#pragma unroll
  for (const Word codes : first_codes.words) {
    own += static_cast<unsigned>(__popc(escapes_in(codes)));
  }
  unsigned index = running_sum(own) - own;
  Vector units[2 * lane_groups];
#pragma unroll
  for (unsigned group = 0; group < lane_groups; ++group) {
    const Vector exponents =
        exponents_of(first_codes.words[group], header.tiers[0], buffers[1], index);
    units[2 * group] = join(exponents, mantissas[group], 0);
    units[2 * group + 1] = join(exponents, mantissas[group], 1);
  }

  std::uint16_t* const dst = expansion.dst + piece.place;
  if (piece.end - piece.begin == block_size &&
      reinterpret_cast<std::uintptr_t>(dst) % alignment == 0) {
#pragma unroll
    for (unsigned at = 0; at < 2 * lane_groups; ++at) {
      store_vector(dst + first_number(lane, at / 2, at % 2), units[at]);
    }
    return;
  }
  // The two buffers together hold the block, from where the lanes store one number at a time.
  auto* const numbers = reinterpret_cast<Byte*>(buffers);
  __syncwarp();
#pragma unroll
  for (unsigned at = 0; at < 2 * lane_groups; ++at) {
    *reinterpret_cast<Vector*>(numbers + 2 * first_number(lane, at / 2, at % 2)) = units[at];
  }
  __syncwarp();
#pragma unroll 4
  for (unsigned at = piece.begin + lane; at < piece.end; at += lanes) {
    dst[at - piece.begin] = static_cast<std::uint16_t>(numbers[2 * at] | numbers[2 * at + 1] << 8);
  }
}

template <class Kernel>
cudaError_t launch_warps(Kernel* kernel, std::size_t count, void** arguments, cudaStream_t stream) {
  const std::size_t grid = detail::divide_up(count, warps);
  return grid > 0x7FFFFFFF
             ? cudaErrorInvalidConfiguration
             : cudaLaunchKernel(kernel, static_cast<unsigned>(grid), threads, arguments, 0, stream);
}

}  // namespace

cudaError_t load_lossless_kernels() {
  return load_each(std::array{entry_of(measure_kernel), entry_of(offset_kernel),
                              entry_of(encode_kernel), entry_of(decode_kernel)});
}

cudaError_t launch_measure_lossless(Source source, std::uint64_t* escape_words,
                                    cudaStream_t stream) {
  void* arguments[] = {&source, &escape_words};
  if (const cudaError_t status =
          launch_warps(measure_kernel, blocks_for(source.size), arguments, stream)) {
    return status;
  }
  return cudaLaunchKernel(offset_kernel, 1, offset_threads, arguments, 0, stream);
}

cudaError_t launch_encode_lossless(Source source, std::uint8_t* dst, cudaStream_t stream) {
  void* arguments[] = {&source, &dst};
  return launch_warps(encode_kernel, blocks_for(source.size), arguments, stream);
}

cudaError_t launch_decode_lossless(Expansion expansion, cudaStream_t stream) {
  void* arguments[] = {&expansion};
  return launch_warps(decode_kernel, expansion.row_count * pieces_in_row(expansion), arguments,
                      stream);
}

}  // namespace tonnage::cuda
