// Lets a conversion kernel note what it loses, by the bounds in core/loss.hpp.
#pragma once

#include "core/loss.hpp"
#include "cuda/element.cuh"

namespace tonnage::cuda {

template <class T>
struct RealOf {
  using Type = T;
};
template <class T>
struct RealOf<Complex<T>> {
  using Type = T;
};

/// The bounds of a pair, as plain numbers, which device code may read.
template <class To, class From>
struct Bounds {
  using Real = typename RealOf<From>::Type;
  using Bits = detail::Bits<sizeof(Real)>;
  static constexpr detail::LossBounds all = detail::loss_bounds_of<typename RealOf<To>::Type, Real>;
  static constexpr bool can_lose = all.can_lose();
  static constexpr auto vanishes_up_to = static_cast<Bits>(all.vanishes_up_to);
  static constexpr auto overflow_begin = static_cast<Bits>(all.overflow_begin);
  static constexpr auto overflow_end = static_cast<Bits>(all.overflow_end);
  static constexpr auto mask_value = static_cast<Bits>(all.mask_value);
};

/// The bits of `detail::Seen` for one element, of a pair that can lose.
template <class To, class From>
__device__ __forceinline__ unsigned watch(From x) {
  if constexpr (is_complex<From> && is_complex<To>) {
    return watch<To>(x.real) | watch<To>(x.imaginary);
  } else if constexpr (is_complex<From>) {
    return watch<To>(x.real);
  } else {
    using Pair = Bounds<To, From>;
    using Bits = typename Pair::Bits;
    Bits bits;
    memcpy(&bits, &x, sizeof(bits));
    const auto magnitude = static_cast<Bits>(static_cast<Bits>(bits << 1) >> 1);
    const bool overflows = magnitude >= Pair::overflow_begin && magnitude < Pair::overflow_end &&
                           bits != Pair::mask_value;
    return (magnitude != 0 ? detail::seen_nonzero : 0U) |
           (magnitude > Pair::vanishes_up_to ? detail::seen_survivor : 0U) |
           (overflows ? detail::seen_overflow : 0U);
  }
}

/// Every thread of the block calls this with what it has seen. Usually one byte crosses the link.
__device__ __forceinline__ void note(unsigned seen, detail::ConversionLosses* losses) {
  const bool nonzero = __syncthreads_or(seen & detail::seen_nonzero) != 0;
  const bool survivor = __syncthreads_or(seen & detail::seen_survivor) != 0;
  const bool overflow = __syncthreads_or(seen & detail::seen_overflow) != 0;
  if (threadIdx.x == 0 && nonzero) {
    *(survivor ? &losses->survived : &losses->vanished) = 1;
    if (overflow) {
      losses->overflowed = 1;
    }
  }
}

}  // namespace tonnage::cuda
