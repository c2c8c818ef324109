// Decodes a box of a quantised weight, from the GPU's memory to the GPU's memory.
//
// A thread makes a unit of eight numbers in each of eight rows, so it works out once what depends
// only on the column. It stores each unit as one or two words, or where the destination is
// transposed, each column. A warp's threads are laid out so that their loads and their stores both
// cover whole sectors.
#include <algorithm>

#include "core/codecs.hpp"
#include "cuda/kernels.hpp"
#include "cuda/watch.cuh"

namespace tonnage::cuda {
namespace {

namespace codecs = detail::codecs;
using codecs::Code;
using codecs::unit_size;
using detail::Codec;
using detail::Quantised;

constexpr unsigned decode_threads = 256;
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
  /// The threads, some of which lie below the last row.
  unsigned count;
  detail::Findings* findings;
};

/// What a block's threads work out together, and keep in shared memory.
struct Tables {
  float codes[16];
  /// For E2M1, whose scales are bytes: each one's value, with the second scale.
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

__device__ __forceinline__ bool has_byte_scales(const Quantised& weight) {
  return weight.scale_type == detail::ScaleType::e4m3 ||
         weight.scale_type == detail::ScaleType::e8m0;
}

/// Where each column has its own. Inlined, it would be most of the library's GPU code.
template <Codec C>
__device__ __noinline__ float2 factors_of_number(const Quantised& weight, unsigned row,
                                                 unsigned column) {
  return factors_in<C>({weight, row}, C == Codec::awq ? column : codecs::group_of(weight, column));
}

/// The factors of a unit whose numbers share them.
template <Codec C>
__device__ __forceinline__ float2 factors_of_unit(const Quantised& weight, unsigned row,
                                                  unsigned unit, unsigned group,
                                                  const Tables& tables) {
  if constexpr (C != Codec::e2m1) {
    return factors_in<C>({weight, row}, group);
  } else if (has_byte_scales(weight)) {
    const codecs::Byte* const at = codecs::row_of(weight.scales, row);
    return {tables.scales[__ldg(at + group * weight.scales.column_stride)], 0};
  } else {
    return factors_of_number<C>(weight, row, unit * unit_size);
  }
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
        group_(codecs::cell_of(weight.scales, unit * unit_size)),
        tables_(tables) {}

  __device__ __forceinline__ Unit read(unsigned row) {
    if constexpr (codecs::has_blocks<C>) {
      return unit_of_block<C>(weight_, row, unit_, tables_);
    } else {
      const auto codes = codecs::codes_of<C>(weight_, row, unit_);
      Unit result;
      if (C == Codec::awq || (C == Codec::uint4 && weight_.groups.cell_bytes != 0)) {
#pragma unroll
        for (unsigned at = 0; at < unit_size; ++at) {
          const float2 own = factors_of_number<C>(weight_, row, unit_ * unit_size + at);
          result.numbers[at] = number_in<C>(codes, at, own, tables_);
        }
        return result;
      }
      if (const auto* const scales = codecs::row_of(weight_.scales, row); scales != loaded_from_) {
        factors_ = factors_of_unit<C>(weight_, row, unit_, group_, tables_);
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

/// Stores the columns from `begin` up to `end` of a unit in eight rows. E2M1 has a scale for each
/// of the rows, and AWQ for each of the columns.
template <Codec C>
__device__ __forceinline__ unsigned decode_columns(const DecodeJob& job, unsigned top,
                                                   unsigned unit, unsigned begin, unsigned end,
                                                   std::uintptr_t dst, const Tables& tables) {
  const Quantised& weight = job.weight;
  const unsigned height = min(static_cast<unsigned>(weight.rows) - top, unit_size);
  const auto row = [&](unsigned down) { return top + min(down, height - 1); };
  std::uint32_t codes[unit_size];
  float2 factors[unit_size];
#pragma unroll
  for (unsigned down = 0; down < unit_size; ++down) {
    codes[down] = codecs::codes_of<C>(weight, row(down), unit);
  }
  if constexpr (C == Codec::e2m1) {
    const unsigned group = codecs::cell_of(weight.scales, unit * unit_size);
#pragma unroll
    for (unsigned down = 0; down < unit_size; ++down) {
      factors[down] = factors_of_unit<C>(weight, row(down), unit, group, tables);
    }
  }
  const bool is_one_group =
      codecs::row_of(weight.scales, top) == codecs::row_of(weight.scales, row(unit_size));
  return with_type(job.dtype, [&]<class To>(To /*type*/) {
    UnitStores<To> stores(dst, job.column_stride, job.row_stride, 0, height);
#pragma unroll 1
    for (unsigned at = begin; at < end; ++at) {
      Unit column;
#pragma unroll
      for (unsigned down = 0; down < unit_size; ++down) {
        if constexpr (C == Codec::awq) {
          factors[down] = down != 0 && is_one_group
                              ? factors[0]
                              : factors_of_number<C>(weight, row(down), unit * unit_size + at);
        }
        column.numbers[down] = number_in<C>(codes[down], at, factors[down], tables);
      }
      stores.store(column, dst + at * job.column_stride);
    }
    return stores.seen();
  });
}

/// Whether eight rows have their codes together, their scales together and their zeros in one word,
/// as GPTQ's do.
bool has_rows_together(const Quantised& weight) {
  return weight.codec == Codec::uint4 && weight.codes.lies_by_columns() &&
         weight.rows % unit_size == 0 && weight.groups.cell_bytes == 0 &&
         weight.scale_type == detail::ScaleType::float16 && weight.scales.cell_rows == 1 &&
         weight.second_scales.cell_bytes == 0 && weight.zeros.cell_bytes != 0 &&
         weight.zeros.first_row % unit_size == 0;
}

/// For such a weight. All the loads come before the first store, so none waits for another.
__device__ __forceinline__ unsigned decode_rows_together(const DecodeJob& job, unsigned top,
                                                         unsigned unit, unsigned begin,
                                                         unsigned end, std::uintptr_t dst,
                                                         const Tables& tables) {
  const Quantised& weight = job.weight;
  const codecs::RowFactors of_top(weight, top);
  const unsigned group = codecs::cell_of(weight.scales, unit * unit_size);
  const std::uint32_t zeros = codecs::load32(of_top.zeros + group * weight.zeros.column_stride);
  const codecs::Byte* const first_scale = of_top.scales + group * weight.scales.column_stride;
  std::uint32_t codes[unit_size];
  float scales[unit_size];
#pragma unroll
  for (unsigned down = 0; down < unit_size; ++down) {
    codes[down] = codecs::codes_of<Codec::uint4>(weight, top + down, unit);
    scales[down] = codecs::half_at(first_scale + down * weight.scales.row_stride);
  }
  return with_type(job.dtype, [&]<class To>(To /*type*/) {
    UnitStores<To> stores(dst, job.row_stride, job.column_stride, begin, end);
#pragma unroll
    for (unsigned down = 0; down < unit_size; ++down) {
      const float2 factors{scales[down], weight.zero + static_cast<float>(zeros >> 4 * down & 15)};
      Unit row;
#pragma unroll
      for (unsigned at = 0; at < unit_size; ++at) {
        row.numbers[at] = number_in<Codec::uint4>(codes[down], at, factors, tables);
      }
      stores.store(row, dst + down * job.row_stride);
    }
    return stores.seen();
  });
}

/// How a thread goes through its eight rows.
enum class Way { row_by_row, rows_together, column_by_column };

template <Codec C, Way W>
__device__ __forceinline__ unsigned decode_share(const DecodeJob& job, unsigned share,
                                                 const Tables& tables) {
  const unsigned place = share >> job.band_shift;
  const unsigned unit = place % job.row_units;
  const unsigned in_band = share & ((1U << job.band_shift) - 1);
  const unsigned top = ((place / job.row_units << job.band_shift) + in_band) * unit_size;
  const auto rows = static_cast<unsigned>(job.weight.rows);
  const unsigned column = unit * unit_size;
  if (top >= rows || column + unit_size <= job.first_column || column >= job.end_column) {
    return 0;
  }
  const unsigned begin = max(job.first_column, column) - column;
  const unsigned end = min(job.end_column - column, unit_size);
  std::uintptr_t dst = job.dst + top * job.row_stride + column * job.column_stride;
  if constexpr (W == Way::rows_together) {
    return decode_rows_together(job, top, unit, begin, end, dst, tables);
  } else if constexpr (W == Way::column_by_column) {
    return decode_columns<C>(job, top, unit, begin, end, dst, tables);
  } else {
    UnitReader<C> reader(job.weight, unit, tables);
    if (job.band_shift == 0) {  // Otherwise the eight rows' codes lie together.
      reader.prefetch(top);
    }
    const unsigned bottom = min(rows, top + unit_size);
    return with_type(job.dtype, [&]<class To>(To /*type*/) {
      UnitStores<To> stores(dst, job.row_stride, job.column_stride, begin, end);
#pragma unroll 1
      for (unsigned row = top; row < bottom; ++row, dst += job.row_stride) {
        stores.store(reader.read(row), dst);
      }
      return stores.seen();
    });
  }
}

/// More blocks on a multiprocessor hide more latency, and leave each thread fewer registers.
template <Codec C, Way W>
constexpr unsigned resident_blocks = C == Codec::e2m1 ? 6 : (W == Way::rows_together ? 4 : 5);

template <Codec C, Way W>
__global__ void __launch_bounds__(decode_threads, resident_blocks<C, W>)
    decode_kernel(const __grid_constant__ DecodeJob job) {
  __shared__ Tables tables;
  if (threadIdx.x < 16) {
    tables.codes[threadIdx.x] = codecs::table_entry<C>(job.weight, threadIdx.x);
  }
  if (C == Codec::e2m1 && has_byte_scales(job.weight)) {
    tables.scales[threadIdx.x] = codecs::with_second_scale(
        job.weight, codecs::byte_scale(job.weight, static_cast<codecs::Byte>(threadIdx.x)));
  }
  __syncthreads();
  unsigned seen = 0;
  if (const unsigned share = blockIdx.x * decode_threads + threadIdx.x; share < job.count) {
    seen = decode_share<C, W>(job, share, tables);
  }
  if (job.findings != nullptr) {
    note(seen, job.findings);
  }
}

template <Codec C>
struct StraightKernel {
  static constexpr void (*value)(DecodeJob) = &decode_kernel<C, Way::row_by_row>;
};

constexpr auto straight_kernels = codecs::codec_table<StraightKernel>();
// For the schemes that store a weight transposed.
constexpr auto mxfp4_kernel = &decode_kernel<Codec::e2m1, Way::column_by_column>;
constexpr auto awq_kernel = &decode_kernel<Codec::awq, Way::column_by_column>;
constexpr auto gptq_kernel = &decode_kernel<Codec::uint4, Way::rows_together>;

auto kernel_for(const Quantised& weight, bool turns) {
  if (turns) {
    return weight.codec == Codec::awq ? awq_kernel : mxfp4_kernel;
  }
  return has_rows_together(weight) ? gptq_kernel
                                   : straight_kernels[static_cast<std::size_t>(weight.codec)];
}

cudaError_t launch_part(const detail::Decoding& part, cudaStream_t stream) {
  const Quantised& weight = part.weight;
  const bool turns = part.turns() && (weight.codec == Codec::e2m1 || weight.codec == Codec::awq);
  const unsigned band_shift = turns || (weight.codes.lies_by_columns() && weight.rows > 1) ? 2 : 0;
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
                static_cast<unsigned>(bands * row_units << band_shift),
                part.findings};
  const auto kernel = kernel_for(weight, turns);
  const std::size_t blocks = detail::divide_up(job.count, decode_threads);
  void* arguments[] = {&job};
  return cudaLaunchKernel(kernel, static_cast<unsigned>(blocks), decode_threads, arguments, 0,
                          stream);
}

}  // namespace

cudaError_t load_decode_kernels() {
  const cudaError_t status = load_each(straight_kernels);
  return status != cudaSuccess ? status
                               : load_each(std::array{mxfp4_kernel, awq_kernel, gptq_kernel});
}

cudaError_t launch_decode(const detail::Decoding& decoding, cudaStream_t stream) {
  cudaError_t status = cudaSuccess;
  decoding.for_each_part(max_launch_numbers, 1, [&](const detail::Decoding& part) {
    status = status != cudaSuccess ? status : launch_part(part, stream);
  });
  return status;
}

}  // namespace tonnage::cuda
