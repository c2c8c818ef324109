#include "cpu/kernels.hpp"

#include <algorithm>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/kernels.cpp"
#include <hwy/foreach_target.h>  // Includes this file again for each target.
#include <hwy/highway.h>

#include "cpu/stages-inl.hpp"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace tonnage::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE void prefetch_ahead(const std::byte* src, std::size_t ahead) {
  // NOLINTNEXTLINE(*-int-to-ptr): the address may lie past the array, where a pointer may not.
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(src) + ahead), 0, 2);
}

/// Takes a line that is soon to be written away from the cache that holds it.
HWY_INLINE void claim_ahead(std::byte* dst) {
  const std::uintptr_t line = reinterpret_cast<std::uintptr_t>(dst) + 1024;
#if HWY_ARCH_X86  // The builtin gives a plain prefetch, as Highway's targets don't enable this one.
  asm volatile("prefetchw (%0)" : : "r"(line));
#else
  __builtin_prefetch(reinterpret_cast<void*>(line), 1);  // NOLINT(*-int-to-ptr)
#endif
}

template <class To, class From>
void convert_groups(std::byte* dst, const std::byte* src, std::size_t count, std::size_t ahead) {
  constexpr bool on_bits =
      std::is_same_v<To, bool> || (std::is_integral_v<To> && std::is_integral_v<From>);
  constexpr std::size_t lane_size =
      std::max({sizeof(Part<To>), sizeof(Part<From>), std::size_t{on_bits ? 1 : 4}});
  const hn::CappedTag<Bits<lane_size>, group_size> d;
  for (std::size_t index = 0; index < count; index += hn::Lanes(d)) {
    const std::byte* const from = src + index * sizeof(From);
    prefetch_ahead(from, ahead);
    if constexpr (detail::is_complex<From>) {
      prefetch_ahead(from + sizeof(Part<From>) * hn::Lanes(d), ahead);
    }
    claim_ahead(dst + index * sizeof(To));
    pack<To>(convert_vector<Part<To>, From>(d, from), dst + index * sizeof(To));
  }
}

template <class To, class From>
struct Convert {
  static constexpr ConvertKernel value = &convert_groups<To, From>;
};

template <class To, class From>
requires(std::is_same_v<To, From> ||
         (detail::is_complex<To> && detail::is_complex<From>)) struct Convert<To, From> {
  static constexpr ConvertKernel value = nullptr;
};

template <bool Streaming>
void copy_lines(std::byte* dst, const std::byte* src, std::size_t src_step, std::size_t lines) {
  constexpr std::size_t words = line_bytes / sizeof(std::uint64_t);
  const hn::CappedTag<std::uint64_t, words> d;
  for (std::size_t line = 0; line < lines; ++line) {
    const std::byte* const from = src + line * src_step;
    auto* const to = reinterpret_cast<std::uint64_t*>(dst + line * line_bytes);
    prefetch_ahead(from, a_page_ahead);
    if constexpr (!Streaming) {
      claim_ahead(dst + line * line_bytes);
    }
    for (std::size_t word = 0; word < words; word += hn::Lanes(d)) {
      const auto bits = hn::LoadU(d, reinterpret_cast<const std::uint64_t*>(from) + word);
      Streaming ? hn::Stream(bits, d, to + word) : hn::Store(bits, d, to + word);
    }
  }
}

const Kernels* target_kernels() {
  static const Kernels table{hwy::TargetName(HWY_TARGET), detail::pair_table<Convert>(),
                             &copy_lines<false>, &copy_lines<true>};
  return &table;
}

}  // namespace
}  // namespace tonnage::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tonnage::cpu {

HWY_EXPORT(target_kernels);

const Kernels& kernels() { return *HWY_DYNAMIC_DISPATCH(target_kernels)(); }

}  // namespace tonnage::cpu
#endif
