// Decodes a box of a quantised weight, from the GPU's memory to the GPU's memory.
//
// A thread makes a unit of eight numbers in each of eight rows, so it works out once what depends
// only on the column. It stores each unit as one or two words, or where the destination is
// transposed, each column. Where the planes allow it, it loads all eight rows first, as a patch.
#include <algorithm>
#include <type_traits>

#include "cuda/kernels.hpp"
#include "cuda/watch.cuh"
#include "encodings/codecs.hpp"
#include "encodings/packing.hpp"

namespace tonnage::cuda {
namespace {

namespace codecs = detail::codecs;
using codecs::Code;
using codecs::unit_size;
using detail::Codec;
using detail::Quantised;

constexpr unsigned decode_threads = 256;
/// Where the destination is transposed, a block's threads make a square.
constexpr unsigned turned_band = 4;
constexpr unsigned turned_side = 1U << turned_band;
static_assert(turned_side * turned_side == decode_threads);
/// A launch counts in 32 bits.
constexpr std::size_t max_launch_numbers = std::size_t{1} << 29;

struct Unit {
  float numbers[unit_size];
};

struct DecodeJob {
  Quantised weight;
  /// Where the number in the weight's first row and column would go.
  std::uintptr_t dst;
  std::ptrdiff_t row_stride;
  std::ptrdiff_t column_stride;
  DType dtype;
  // The weight's columns that are wanted.
  unsigned first_column;
  unsigned end_column;
  unsigned row_units;
  /// 2^band_shift neighbouring threads take the same unit of different rows.
  unsigned band_shift;
  detail::ConversionLosses* losses;
  /// If set, the destination has a row of `row_units` for each of these indices.
  const std::int64_t* indices = nullptr;
  unsigned index_count = 0;
  /// Whether those rows lie one after another in the weight's only row.
  bool is_one_row = false;
};

/// What a block's threads work out together, and keep in shared memory.
struct Tables {
  float codes[16];
  /// For a patch of E2M1: each byte's value as a scale, with the second scale.
  float scales[decode_threads];
};

/// `bits` holds the code in its lowest byte.
template <Code Kind>
__device__ __forceinline__ float code_less_zero(unsigned bits, float zero, const Tables& tables) {
  if constexpr (Kind == Code::table) {
    return tables.codes[bits];
  } else if constexpr (Kind == Code::e4m3) {
    return widen(Float8E4M3FN{static_cast<std::uint8_t>(bits)});
  } else if constexpr (Kind == Code::e5m2) {
    return widen(Float8E5M2{static_cast<std::uint8_t>(bits)});
  } else {  // A GPU converts integers at a fraction of the speed at which it subtracts.
    return __uint_as_float(0x4B000000 | bits) - (0x1p23F + zero);
  }
}

template <Codec C>
__device__ __forceinline__ Unit unit_of_block(const Quantised& weight, unsigned row, unsigned unit,
                                              const Tables& tables) {
  using Block = codecs::Block<C>;
  constexpr unsigned units = Block::numbers / unit_size;
  const auto* const block = codecs::bytes_at(weight.codes.start + row * weight.codes.row_stride +
                                             unit / units * weight.codes.column_stride);
  const codecs::Factors factors = Block::factors(block, unit % units / (Block::group / unit_size));
  const std::uint64_t codes = Block::codes(block, unit % units);
  Unit result;
#pragma unroll
  for (unsigned at = 0; at < unit_size; ++at) {
    const float value = codecs::times(
        code_less_zero<Block::code>(codes >> (8 * at) & 255, Block::zero, tables), factors.scale);
    result.numbers[at] = Block::has_offset ? value + factors.offset : value;
  }
  return result;
}

/// A scale, and a zero point.
template <Codec C>
__device__ __forceinline__ float2 factors_in(const codecs::RowFactors& of_row, unsigned group) {
  return {of_row.scale(group), codecs::code_of<C> == Code::integer ? of_row.zero<C>(group) : 0};
}

/// Where each column has its own. Inlined, it would be most of the library's GPU code.
template <Codec C>
__device__ __noinline__ float2 factors_of_number(const Quantised& weight, unsigned row,
                                                 unsigned column) {
  return factors_in<C>({weight, row}, C == Codec::awq ? column : codecs::group_of(weight, column));
}

/// One number of a unit whose codec has planes of scales.
template <Codec C, class Codes>
__device__ __forceinline__ float number_in(Codes codes, unsigned at, float2 factors,
                                           const Tables& tables) {
  const unsigned bits = codecs::has_nibbles<C> ? codes >> codecs::shift_of<C>(at) & 15
                                               : std::uint64_t{codes} >> (8 * at) & 255;
  return codecs::times(code_less_zero<codecs::code_of<C>>(bits, factors.y, tables), factors.x);
}

/// Decodes the same unit of one row after another.
template <Codec C>
class UnitReader {
 public:
  __device__ __forceinline__ UnitReader(const Quantised& weight, unsigned unit,
                                        const Tables& tables)
      : weight_(weight),
        unit_(unit),
        group_(codecs::group_in_order(weight, unit * unit_size)),
        tables_(tables) {}

  __device__ __forceinline__ Unit read(unsigned row) {
    if constexpr (codecs::has_blocks<C>) {
      return unit_of_block<C>(weight_, row, unit_, tables_);
    } else {
      const auto codes = codecs::codes_of<C>(weight_, row, unit_);
      Unit result;
      if (C == Codec::awq || (codecs::may_be_reordered<C> && weight_.groups.cell_bytes != 0)) {
#pragma unroll
        for (unsigned at = 0; at < unit_size; ++at) {
          const float2 own = factors_of_number<C>(weight_, row, unit_ * unit_size + at);
          result.numbers[at] = number_in<C>(codes, at, own, tables_);
        }
        return result;
      }
      if (const auto* const scales = codecs::scales_of_row(weight_, row); scales != loaded_from_) {
        factors_ = factors_in<C>({weight_, row}, group_);
        loaded_from_ = scales;
      }
#pragma unroll
      for (unsigned at = 0; at < unit_size; ++at) {
        result.numbers[at] = number_in<C>(codes, at, factors_, tables_);
      }
      return result;
    }
  }

  /// Asks for the codes and the scales of eight rows, so that their loads don't wait in turn.
  __device__ __forceinline__ void prefetch(unsigned top) const {
    const auto ask = [&](const detail::Plane& plane, std::size_t across) {
#pragma unroll
      for (unsigned down = 0; down < unit_size; ++down) {
        const unsigned row = min(top + down, static_cast<unsigned>(weight_.rows) - 1);
        asm volatile(
            "prefetch.global.L2 [%0];" ::"l"(plane.start + row * plane.row_stride + across));
      }
    };
    ask(weight_.codes, codecs::unit_offset<C>(weight_, unit_));
    if (!codecs::has_blocks<C> && weight_.scales.cell_rows == 1) {
      ask(weight_.scales, group_ * weight_.scales.column_stride);
    }
  }

 private:
  const Quantised& weight_;
  unsigned unit_;
  unsigned group_;
  const Tables& tables_;
  float2 factors_{};
  const codecs::Byte* loaded_from_ = nullptr;
};

/// The larger magnitude, or NaN if either is.
__device__ __forceinline__ float larger(float peak, float x) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(fabsf(x)));
  return peak;
#else
  return fabsf(x) > peak || x != x ? fabsf(x) : peak;
#endif
}

/// For a unit at an edge, or a destination with gaps. Returns what it has seen.
template <class To>
__device__ __noinline__ unsigned store_singly(Unit unit, std::uintptr_t dst, std::ptrdiff_t stride,
                                              unsigned begin, unsigned end) {
  unsigned seen = 0;
#pragma unroll
  for (unsigned at = 0; at < unit_size; ++at) {
    if (at >= begin && at < end) {
      *reinterpret_cast<To*>(dst + at * stride) = convert<To>(unit.numbers[at]);
      if constexpr (sizeof(To) < sizeof(float)) {
        seen |= watch<To>(unit.numbers[at]);
      }
    }
  }
  return seen;
}

/// Stores the numbers from `begin` up to `end` of units that lie `apart` bytes from each other.
template <class To>
class UnitStores {
 public:
  __device__ __forceinline__ UnitStores(std::uintptr_t first, std::ptrdiff_t apart,
                                        std::ptrdiff_t stride, unsigned begin, unsigned end)
      : stride_(stride),
        begin_(begin),
        end_(end),
        are_words_(stride == sizeof(To) && (first | apart) % sizeof(uint4) == 0 &&
                   end - begin == unit_size) {}

  __device__ __forceinline__ void store(const Unit& unit, std::uintptr_t dst) {
    float peak = peak_;
    To packed[unit_size];
#pragma unroll
    for (unsigned at = 0; at < unit_size; ++at) {
      peak = sizeof(To) < sizeof(float) ? larger(peak, unit.numbers[at]) : 0;
      packed[at] = convert<To>(unit.numbers[at]);
    }
    // Below the largest float16, the largest magnitude shows all that the others would.
    if (!are_words_ || !(peak <= 65504.0F)) {
      seen_ |= store_singly<To>(unit, dst, stride_, begin_, end_);
      return;
    }
    peak_ = peak;
    uint4 words[sizeof(packed) / sizeof(uint4)];
    memcpy(words, packed, sizeof(packed));
#pragma unroll
    for (unsigned word = 0; word < sizeof(packed) / sizeof(uint4); ++word) {
      __stwb(reinterpret_cast<uint4*>(dst) + word, words[word]);
    }
  }

  /// The bits of `detail::Seen`.
  __device__ __forceinline__ unsigned seen() const {
    if constexpr (sizeof(To) < sizeof(float)) {
      return seen_ | watch<To>(peak_);
    } else {
      return 0;
    }
  }

 private:
  std::ptrdiff_t stride_;
  unsigned begin_;
  unsigned end_;
  bool are_words_;
  float peak_ = 0;
  unsigned seen_ = 0;
};

/// Calls `work` with a value of the type that kernels use for the dtype.
template <class Work>
__device__ __forceinline__ unsigned with_type(DType dtype, const Work& work) {
  return dtype == DType::bfloat16  ? work(BFloat16{})
         : dtype == DType::float16 ? work(Float16{})
                                   : work(float{});
}

/// What one thread decodes: the columns from `begin` up to `end` of a unit, in up to eight rows.
struct Share {
  __device__ __forceinline__ Share(const DecodeJob& job, unsigned thread) {
    const unsigned number = blockIdx.x * decode_threads + thread;
    const unsigned place = number >> job.band_shift;
    const unsigned in_band = number & ((1U << job.band_shift) - 1);
    unit = place % job.row_units;
    top = ((place / job.row_units << job.band_shift) + in_band) * unit_size;
    const auto rows = static_cast<unsigned>(job.weight.rows);
    const unsigned column = unit * unit_size;
    is_wanted = top < rows && column + unit_size > job.first_column && column < job.end_column;
    height = min(rows - top, unit_size);
    begin = max(job.first_column, column) - column;
    end = min(job.end_column - column, unit_size);
    dst = job.dst + top * job.row_stride + column * job.column_stride;
  }

  /// Makes it the share of a look-up, in which a thread has a unit of one row.
  __device__ __forceinline__ void look_up(const DecodeJob& job) {
    const unsigned at = top / unit_size;
    is_wanted = at < job.index_count;
    const auto row = static_cast<unsigned>(is_wanted ? job.indices[at] : 0);
    dst = job.dst + at * job.row_stride + unit * unit_size * job.column_stride;
    unit += job.is_one_row ? row * job.row_units : 0;
    top = job.is_one_row ? 0 : row;
    height = 1;
  }

  /// The last row stands in for those below it.
  __device__ __forceinline__ unsigned within(unsigned down) const { return min(down, height - 1); }

  bool is_wanted;
  unsigned unit;
  unsigned top;
  unsigned height;
  unsigned begin;
  unsigned end;
  std::uintptr_t dst;
};

template <Codec C, bool HasLastFactor>
__device__ __forceinline__ unsigned decode_row_by_row(const DecodeJob& job, const Share& share,
                                                      const Tables& tables) {
  const float last_factor = HasLastFactor ? codecs::last_factor(job.weight) : 1;
  UnitReader<C> reader(job.weight, share.unit, tables);
  if (job.band_shift == 0 && share.height > 1) {  // In a band, the rows' codes lie together.
    reader.prefetch(share.top);
  }
  return with_type(job.dtype, [&]<class To>(To /*type*/) {
    UnitStores<To> stores(share.dst, job.row_stride, job.column_stride, share.begin, share.end);
    std::uintptr_t dst = share.dst;
#pragma unroll 1
    for (unsigned row = share.top; row < share.top + share.height; ++row, dst += job.row_stride) {
      Unit unit = reader.read(row);
      if constexpr (HasLastFactor) {
#pragma unroll
        for (float& number : unit.numbers) {
          number = codecs::times(number, last_factor);
        }
      }
      stores.store(unit, dst);
    }
    return stores.seen();
  });
}

/// A share's codes and its rows' factors, which are all loaded before the first store, so that no
/// load waits for another. AWQ's factors belong to columns, and aren't here.
template <Codec C>
struct Patch {
  std::conditional_t<codecs::has_nibbles<C>, std::uint32_t, std::uint64_t> codes[unit_size];
  float2 factors[unit_size];
};

/// A patch of these always has eight rows.
template <Codec C>
constexpr bool is_like_gptq = C == Codec::uint4 || C == Codec::gptq8;

/// Whether a patch can hold the weight's factors. Of integers, eight rows must have their codes
/// together, their scales together and their zeros in whole words, as GPTQ's do.
bool has_patches(const Quantised& weight) {
  using detail::ScaleType;
  if (weight.codec == Codec::e2m1) {
    return weight.scales.cell_rows == 1 &&
           (weight.scale_type == ScaleType::e4m3 || weight.scale_type == ScaleType::e8m0);
  }
  return (weight.codec == Codec::uint4 || weight.codec == Codec::gptq8) &&
         weight.codes.lies_by_columns() && weight.rows % unit_size == 0 &&
         weight.groups.cell_bytes == 0 && weight.scale_type == ScaleType::float16 &&
         weight.scales.cell_rows == 1 && weight.second_scales.cell_bytes == 0 &&
         weight.zeros.cell_bytes != 0 && weight.zeros.first_row % unit_size == 0;
}

template <Codec C>
__device__ __forceinline__ Patch<C> load_patch(const Quantised& weight, const Share& share,
                                               const Tables& tables) {
  const codecs::RowFactors of_top(weight, share.top);
  const unsigned group = codecs::cell_of(weight.scales, share.unit * unit_size);
  const codecs::Byte* const scales = of_top.scales + group * weight.scales.column_stride;
  std::uint32_t zeros[2]{};
  if constexpr (is_like_gptq<C>) {
    const codecs::Byte* const at = of_top.zeros + group * weight.zeros.column_stride;
    zeros[0] = codecs::zeros_at<C>(weight, at);
    zeros[1] = C == Codec::gptq8 ? codecs::zeros_at<C>(weight, at + weight.zeros.row_stride) : 0;
  }
  Patch<C> patch{};
#pragma unroll
  for (unsigned down = 0; down < unit_size; ++down) {
    const unsigned row = is_like_gptq<C> ? down : share.within(down);
    patch.codes[down] = codecs::codes_of<C>(weight, share.top + row, share.unit);
    const codecs::Byte* const scale = scales + row * weight.scales.row_stride;
    if constexpr (C == Codec::e2m1) {
      patch.factors[down].x = tables.scales[__ldg(scale)];
    } else if constexpr (is_like_gptq<C>) {
      const unsigned zero =
          C == Codec::uint4 ? zeros[0] >> 4 * down & 15 : zeros[down / 4] >> down % 4 * 8 & 255;
      patch.factors[down] = {codecs::half_at(scale), static_cast<float>(zero)};
    }
  }
  return patch;
}

/// Where the destination is transposed, a warp's stores go down the rows. Its loads must go along
/// them, so each thread loads for its mirror image in the square, and they swap through shared
/// memory.
template <Codec C>
__device__ __forceinline__ Patch<C> load_turned_patch(const DecodeJob& job, const Tables& tables) {
  // A gap after each side spreads a warp's writes over the banks.
  __shared__ uint2 swapped[unit_size][decode_threads + turned_side];
  const unsigned other = threadIdx.x % turned_side * turned_side + threadIdx.x / turned_side;
  if (const Share share(job, other); share.is_wanted) {
    const Patch<C> patch = load_patch<C>(job.weight, share, tables);
#pragma unroll
    for (unsigned down = 0; down < unit_size; ++down) {
      swapped[down][other + other / turned_side] = {patch.codes[down],
                                                    __float_as_uint(patch.factors[down].x)};
    }
  }
  __syncthreads();
  Patch<C> patch{};
#pragma unroll
  for (unsigned down = 0; down < unit_size; ++down) {
    const uint2 own = swapped[down][threadIdx.x + threadIdx.x / turned_side];
    patch.codes[down] = own.x;
    patch.factors[down].x = __uint_as_float(own.y);
  }
  return patch;
}

template <Codec C>
__device__ __forceinline__ unsigned store_rows(const DecodeJob& job, const Share& share,
                                               const Patch<C>& patch, const Tables& tables) {
  return with_type(job.dtype, [&]<class To>(To /*type*/) {
    UnitStores<To> stores(share.dst, job.row_stride, job.column_stride, share.begin, share.end);
#pragma unroll
    for (unsigned down = 0; down < unit_size; ++down) {
      if (is_like_gptq<C> || down < share.height) {
        Unit row;
#pragma unroll
        for (unsigned at = 0; at < unit_size; ++at) {
          row.numbers[at] = number_in<C>(patch.codes[down], at, patch.factors[down], tables);
        }
        stores.store(row, share.dst + down * job.row_stride);
      }
    }
    return stores.seen();
  });
}

template <Codec C>
__device__ __forceinline__ unsigned store_columns(const DecodeJob& job, const Share& share,
                                                  Patch<C> patch, const Tables& tables) {
  const Quantised& weight = job.weight;
  const bool is_one_group = codecs::row_of(weight.scales, share.top) ==
                            codecs::row_of(weight.scales, share.top + share.height - 1);
  return with_type(job.dtype, [&]<class To>(To /*type*/) {
    UnitStores<To> stores(share.dst, job.column_stride, job.row_stride, 0, share.height);
#pragma unroll 1
    for (unsigned at = share.begin; at < share.end; ++at) {
      Unit column;
#pragma unroll
      for (unsigned down = 0; down < unit_size; ++down) {
        if constexpr (C == Codec::awq) {
          patch.factors[down] = down != 0 && is_one_group
                                    ? patch.factors[0]
                                    : factors_of_number<C>(weight, share.top + share.within(down),
                                                           share.unit * unit_size + at);
        }
        column.numbers[down] = number_in<C>(patch.codes[down], at, patch.factors[down], tables);
      }
      stores.store(column, share.dst + at * job.column_stride);
    }
    return stores.seen();
  });
}

/// How a thread goes through its share.
enum class Way { row_by_row, patch, turned_patch };

template <Codec C, Way W>
__device__ __forceinline__ unsigned decode_share(const DecodeJob& job, const Tables& tables) {
  Share share(job, threadIdx.x);
  if (W == Way::row_by_row && job.indices != nullptr) {
    share.look_up(job);
  }
  if constexpr (W == Way::turned_patch) {
    const Patch<C> patch = load_turned_patch<C>(job, tables);
    return share.is_wanted ? store_columns<C>(job, share, patch, tables) : 0;
  } else if constexpr (W == Way::patch) {
    return share.is_wanted
               ? store_rows<C>(job, share, load_patch<C>(job.weight, share, tables), tables)
               : 0;
  } else {
    // A test within the loop would slow the weights that have no such factor.
    if constexpr (codecs::has_blocks<C> || C == Codec::int8) {
      if (job.weight.second_scales.cell_bytes != 0 || job.weight.last_factor != 1) {
        return share.is_wanted ? decode_row_by_row<C, true>(job, share, tables) : 0;
      }
    }
    return share.is_wanted ? decode_row_by_row<C, false>(job, share, tables) : 0;
  }
}

/// More blocks on a multiprocessor hide more latency, and leave each thread fewer registers. With
/// five, gptq8 would spill.
template <Codec C, Way W>
constexpr unsigned resident_blocks = (W == Way::row_by_row) && (C != Codec::gptq8) ? 5 : 4;

/// nvcc can't launch a kernel whose template argument is an enumeration's value that has no name.
template <unsigned CodecNumber, Way W>
__global__ void __launch_bounds__(decode_threads,
                                  resident_blocks<static_cast<Codec>(CodecNumber), W>)
    decode_kernel(const __grid_constant__ DecodeJob job) {
  constexpr auto C = static_cast<Codec>(CodecNumber);
  __shared__ Tables tables;
  if (threadIdx.x < 16) {
    tables.codes[threadIdx.x] = codecs::table_entry<C>(job.weight, threadIdx.x);
  }
  if constexpr (C == Codec::e2m1 && W != Way::row_by_row) {
    tables.scales[threadIdx.x] = codecs::with_second_scale(
        job.weight, codecs::byte_scale(job.weight, static_cast<codecs::Byte>(threadIdx.x)));
  }
  __syncthreads();
  const unsigned seen = decode_share<C, W>(job, tables);
  if (job.losses != nullptr) {
    note(seen, job.losses);
  }
}

template <Codec C, Way W>
constexpr auto kernel_for = &decode_kernel<static_cast<unsigned>(C), W>;

template <Codec C>
struct StraightKernel {
  static constexpr void (*value)(DecodeJob) = kernel_for<C, Way::row_by_row>;
};

constexpr auto straight_kernels = codecs::codec_table<StraightKernel>();
constexpr auto e2m1_kernel = kernel_for<Codec::e2m1, Way::patch>;
constexpr auto gptq_kernel = kernel_for<Codec::uint4, Way::patch>;
constexpr auto gptq8_kernel = kernel_for<Codec::gptq8, Way::patch>;
// For the schemes that store a weight transposed.
constexpr auto turned_e2m1_kernel = kernel_for<Codec::e2m1, Way::turned_patch>;
constexpr auto turned_awq_kernel = kernel_for<Codec::awq, Way::turned_patch>;

struct Launch {
  void (*kernel)(DecodeJob);
  unsigned band_shift;
};

Launch launch_for(const detail::Decoding& part) {
  const Quantised& weight = part.weight;
  const unsigned straight_band = weight.codes.lies_by_columns() && weight.rows > 1 ? 2 : 0;
  if (weight.codec == Codec::awq && part.turns()) {
    return {turned_awq_kernel, turned_band};
  }
  if (!has_patches(weight)) {
    return {straight_kernels[static_cast<std::size_t>(weight.codec)], straight_band};
  }
  if (weight.codec != Codec::e2m1) {
    return {weight.codec == Codec::uint4 ? gptq_kernel : gptq8_kernel, straight_band};
  }
  return part.turns() ? Launch{turned_e2m1_kernel, turned_band}
                      : Launch{e2m1_kernel, straight_band};
}

cudaError_t launch_job(void (*kernel)(DecodeJob), DecodeJob& job, std::size_t threads,
                       cudaStream_t stream) {
  const auto blocks = static_cast<unsigned>(detail::divide_up(threads, decode_threads));
  void* arguments[] = {&job};
  return cudaLaunchKernel(kernel, blocks, decode_threads, arguments, 0, stream);
}

cudaError_t launch_part(const detail::Decoding& part, cudaStream_t stream) {
  const Quantised& weight = part.weight;
  const auto [kernel, band_shift] = launch_for(part);
  const std::size_t bands = detail::divide_up(weight.rows, unit_size << band_shift);
  const std::size_t row_units = detail::divide_up(weight.columns, unit_size);
  DecodeJob job{weight,
                detail::stepped(part.dst.start, part.first_column, -part.column_stride),
                part.row_stride,
                part.column_stride,
                part.dst.dtype,
                static_cast<unsigned>(part.first_column),
                static_cast<unsigned>(part.first_column + part.columns),
                static_cast<unsigned>(row_units),
                band_shift,
                part.losses};
  return launch_job(kernel, job, bands * row_units << band_shift, stream);
}

}  // namespace

cudaError_t load_decode_kernels() {
  const cudaError_t status = load_each(straight_kernels);
  return status != cudaSuccess ? status
                               : load_each(std::array{e2m1_kernel, gptq_kernel, gptq8_kernel,
                                                      turned_e2m1_kernel, turned_awq_kernel});
}

cudaError_t launch_decode(const detail::Decoding& decoding, cudaStream_t stream) {
  cudaError_t status = cudaSuccess;
  decoding.for_each_part(max_launch_numbers, 1, [&](const detail::Decoding& part) {
    status = status != cudaSuccess ? status : launch_part(part, stream);
  });
  return status;
}

cudaError_t launch_look_up(const detail::Decoding& weight, const detail::Lookup& rows,
                           cudaStream_t stream) {
  const std::size_t row_units = detail::divide_up(rows.row_size, unit_size);
  const std::size_t step = std::max<std::size_t>(max_launch_numbers / unit_size / row_units, 1);
  const auto row_bytes = static_cast<std::ptrdiff_t>(rows.row_size) * weight.column_stride;
  cudaError_t status = cudaSuccess;
  for (std::size_t first = 0; first < rows.count && status == cudaSuccess; first += step) {
    DecodeJob job{weight.weight,
                  detail::stepped(weight.dst.start, first, row_bytes),
                  row_bytes,
                  weight.column_stride,
                  weight.dst.dtype,
                  0,
                  static_cast<unsigned>(rows.row_size),
                  static_cast<unsigned>(row_units),
                  0,
                  nullptr,
                  rows.indices + first,
                  static_cast<unsigned>(std::min(step, rows.count - first)),
                  weight.columns != rows.row_size};
    status = launch_job(straight_kernels[static_cast<std::size_t>(weight.weight.codec)], job,
                        job.index_count * row_units, stream);
  }
  return status;
}

}  // namespace tonnage::cuda
