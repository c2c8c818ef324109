// The loads and the float arithmetic that all codecs use, on the host and on a GPU.
//
// Each operation on floats is rounded by itself, as the formats' own decoders do, so none may be
// fused with the next.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define TONNAGE_SHARED __host__ __device__ __forceinline__
#else
#define TONNAGE_SHARED [[gnu::always_inline]] inline
#endif

namespace tonnage::detail::codecs {

using Byte = std::uint8_t;

/// A **unit** is eight neighbouring numbers of a row. Its codes come as the bytes of one 64-bit
/// word, or as the nibbles of a 32-bit one.
inline constexpr unsigned unit_size = 8;

TONNAGE_SHARED const Byte* bytes_at(std::uintptr_t address) {
  return reinterpret_cast<const Byte*>(address);  // NOLINT(*-int-to-ptr)
}

// Loads take any alignment. A GPU has only aligned ones, so it shifts the words that hold the
// bytes.

TONNAGE_SHARED std::uint32_t load32(const Byte* at) {
#ifdef __CUDA_ARCH__
  const unsigned shift = reinterpret_cast<std::uintptr_t>(at) % 4;
  const auto* const words = reinterpret_cast<const std::uint32_t*>(at - shift);
  return __funnelshift_r(__ldg(words), shift != 0 ? __ldg(words + 1) : 0, 8 * shift);
#else
  std::uint32_t word = 0;
  std::memcpy(&word, at, sizeof(word));
  return word;
#endif
}

TONNAGE_SHARED std::uint64_t load64(const Byte* at) {
  return load32(at) | std::uint64_t{load32(at + 4)} << 32;
}

TONNAGE_SHARED std::uint32_t load16(const Byte* at) { return at[0] | std::uint32_t{at[1]} << 8; }

TONNAGE_SHARED float as_float(std::uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

/// The host's compiler is told not to fuse, and nvcc never fuses this.
TONNAGE_SHARED float times(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

template <class Integer>
TONNAGE_SHARED float scaled(float scale, Integer count) {
  return times(scale, static_cast<float>(count));
}

/// The value of a small float's bits without its sign, if the largest exponent were like any other.
template <unsigned MantissaBits, unsigned Bias>
TONNAGE_SHARED float magnitude_of(std::uint32_t bits) {
  return bits >> MantissaBits == 0 ? scaled(as_float((128 - Bias - MantissaBits) << 23), bits)
                                   : as_float((bits << (23 - MantissaBits)) + ((127 - Bias) << 23));
}

TONNAGE_SHARED float half_at(const Byte* at) {
  const std::uint32_t bits = load16(at);
#ifdef __CUDA_ARCH__
  float value = 0;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<std::uint16_t>(bits)));
  return value;
#else
  const std::uint32_t rest = bits & 0x7FFF;
  const float magnitude =
      rest >= 0x7C00 ? as_float(0x7F800000 | rest << 13) : magnitude_of<10, 15>(rest);
  return as_float(std::bit_cast<std::uint32_t>(magnitude) | (bits & 0x8000) << 16);
#endif
}

/// What a code stands for, before its zero point and its scale.
enum class Code { integer, table, e4m3, e5m2 };

}  // namespace tonnage::detail::codecs
