#include "cpu/convert.hpp"

#include <hwy/cache_control.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <tonnage/interop/process.hpp>
#include <tonnage/interop/sizes.hpp>

#include "core/fill_pattern.hpp"
#include "core/loss.hpp"

namespace tonnage::cpu {
namespace {

constexpr std::size_t max_element_size = 16;
/// A copy this large is unlikely to find its source in the core's own cache.
constexpr std::size_t prefetching_bytes = 128 * detail::kib;
/// Small enough to stay in the first-level cache, and for reads and writes to overlap in time.
constexpr std::size_t block_bytes = 1024;
static_assert(block_bytes % (group_size * max_element_size) == 0);

/// The bytes before the first cache line boundary, at most `bytes`.
std::size_t head_bytes(const std::byte* dst, std::size_t bytes) {
  return std::min(bytes, (0 - detail::address(dst)) % line_bytes);
}

/// Between streaming stores, these cores read up to a third faster with no prefetch.
bool is_amd() {
#if HWY_ARCH_X86
  return __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}

void note(unsigned seen, detail::ConversionLosses& losses) {
  const auto set = [](std::uint8_t& flag) {
    std::atomic_ref(flag).store(1, std::memory_order_relaxed);
  };
  if ((seen & detail::seen_nonzero) != 0) {
    set((seen & detail::seen_survivor) != 0 ? losses.survived : losses.vanished);
  }
  if ((seen & detail::seen_overflow) != 0) {
    set(losses.overflowed);
  }
}

DType part_dtype(DType complex) {
  return complex == DType::complex64 ? DType::float32 : DType::float64;
}

void fill_pitched(const Span& dst, const Scalar& value) {
  alignas(line_bytes) std::array<std::byte, 4 * block_bytes> block;
  cpu::fill(Span(block.data(), block.size() / element_size(dst.dtype()), dst.dtype()), value);
  auto* row = static_cast<std::byte*>(dst.writable_data());
  const std::size_t row_bytes = dst.row_size() * element_size(dst.dtype());
  std::size_t left = dst.nbytes();
  for (std::size_t bytes = dst.run(0).nbytes(); left != 0; bytes = std::min(left, row_bytes)) {
    for (std::size_t done = 0; done < bytes; done += block.size()) {
      std::memcpy(row + done, block.data(), std::min(block.size(), bytes - done));
    }
    left -= bytes;
    row += left != 0 ? bytes + dst.pitch() - row_bytes : 0;
  }
}

}  // namespace

Stores stores_for(std::size_t bytes) {
  return bytes >= 16 * detail::mib ? Stores::streaming : Stores::cached;
}

Converter::Converter(const detail::Move& move, Stores stores)
    : stores_(stores), losses_(move.losses) {
  DType to = move.dst.dtype;
  DType from = move.src.dtype;
  if (to != from) {
    if (detail::traits(to).is_complex && detail::traits(from).is_complex) {
      to = part_dtype(to);
      from = part_dtype(from);
      parts_ = 2;
    }
    kernel_ = (losses_ != nullptr ? simd_.convert_watched : simd_.convert)
                  .at(detail::pair_index(to, from));
    mode_.emplace();
  }
  dst_size_ = element_size(to);
  src_size_ = element_size(from);
}

Converter::~Converter() {
  if (stores_ == Stores::streaming) {
    hwy::FlushStream();
  }
  if (losses_ != nullptr) {
    note(seen_, *losses_);
  }
}

void Converter::operator()(std::byte* dst, const std::byte* src, std::size_t count) {
  if (kernel_ == nullptr && stores_ == Stores::cached && count * dst_size_ < prefetching_bytes) {
    std::memcpy(dst, src, count * dst_size_);
    return;
  }
  ahead_ = a_page_ahead;
  convert(dst, src, count);
}

void Converter::operator()(std::byte* dst, const std::byte* src, std::size_t count,
                           const std::byte* later) {
  // The kernels pass over the parts of lines at a run's ends.
  __builtin_prefetch(later, 0, 2);
  __builtin_prefetch(detail::pointer_to(detail::address(later) + count * parts_ * src_size_ - 1), 0,
                     2);
  if (kernel_ == nullptr && count * dst_size_ <= 2 * line_bytes) {
    std::memcpy(dst, src, count * dst_size_);
    return;
  }
  ahead_ = detail::address(later) - detail::address(src);
  convert(dst, src, count);
}

void Converter::convert(std::byte* dst, const std::byte* src, std::size_t count) {
  if (kernel_ == nullptr) {
    copy(dst, src, count * dst_size_);
  } else if (stores_ == Stores::streaming) {
    convert_streaming(dst, src, count * parts_);
  } else {
    convert_cached(dst, src, count * parts_);
  }
}

void Converter::copy(std::byte* dst, const std::byte* src, std::size_t bytes) const {
  const std::size_t head = head_bytes(dst, bytes);
  const std::size_t lines = (bytes - head) / line_bytes;
  const std::size_t tail = head + lines * line_bytes;
  std::memcpy(dst, src, head);
  (stores_ == Stores::cached ? simd_.copy_lines : simd_.stream_lines)(dst + head, src + head,
                                                                      line_bytes, lines, ahead_);
  std::memcpy(dst + tail, src + tail, bytes - tail);
}

/// Elements after the last whole group go through padded buffers, and so through the same code.
void Converter::convert_cached(std::byte* dst, const std::byte* src, std::size_t count) {
  const std::size_t rest = count % group_size;
  const std::size_t whole = count - rest;
  seen_ |= kernel_(dst, src, whole, ahead_);
  if (rest != 0) {
    alignas(line_bytes) std::array<std::byte, group_size * max_element_size> in{};
    alignas(line_bytes) std::array<std::byte, group_size * max_element_size> out;
    std::memcpy(in.data(), src + whole * src_size_, rest * src_size_);
    seen_ |= kernel_(out.data(), in.data(), group_size, 0);
    std::memcpy(dst + whole * dst_size_, out.data(), rest * dst_size_);
  }
}

void Converter::convert_streaming(std::byte* dst, const std::byte* src, std::size_t count) {
  const std::size_t dst_size = dst_size_;
  const std::size_t src_size = src_size_;
  std::size_t done = head_bytes(dst, count * dst_size) / dst_size;
  convert_cached(dst, src, done);
  // A complex number that straddles the boundary leaves every block misaligned.
  if (detail::address(dst + done * dst_size) % line_bytes == 0) {
    alignas(line_bytes) std::array<std::byte, block_bytes> block;
    const bool narrows = src_size > dst_size;
    const std::size_t ahead = narrows && is_amd() && ahead_ == a_page_ahead ? 0 : ahead_;
    // Where reads outweigh writes, a long burst of writes would leave the reads idle.
    const std::size_t step =
        narrows ? std::max(group_size, block_bytes / 2 / src_size) : block_bytes / dst_size;
    for (; count - done >= step; done += step) {
      seen_ |= kernel_(block.data(), src + done * src_size, step, ahead);
      simd_.stream_lines(dst + done * dst_size, block.data(), line_bytes,
                         step * dst_size / line_bytes, 0);
    }
  }
  convert_cached(dst + done * dst_size, src + done * src_size, count - done);
}

void fill(const Span& dst, const Scalar& value, Stores stores) {
  if (dst.size() == 0) {
    return;
  }
  if (!dst.is_contiguous()) {
    fill_pitched(dst, value);
    return;
  }
  auto* out = static_cast<std::byte*>(dst.writable_data());
  const std::size_t head = head_bytes(out, dst.nbytes());
  const auto line_at = [&](std::size_t offset) {
    const auto pattern = detail::fill_pattern(value, offset);
    return std::array{pattern, pattern, pattern, pattern};
  };
  std::memcpy(out, line_at(0).data(), head);
  out += head;

  alignas(line_bytes) const auto line = line_at(head);
  static_assert(sizeof(line) == line_bytes);
  const std::size_t lines = (dst.nbytes() - head) / line_bytes;
  if (stores == Stores::streaming) {
    kernels().stream_lines(out, line[0].data(), 0, lines, 0);
    hwy::FlushStream();
  } else {
    for (std::size_t index = 0; index < lines; ++index) {
      std::memcpy(out + index * line_bytes, line.data(), line_bytes);
    }
  }
  std::memcpy(out + lines * line_bytes, line.data(), (dst.nbytes() - head) % line_bytes);
}

}  // namespace tonnage::cpu

std::string_view tonnage::detail::simd_target() { return cpu::kernels().target; }
