#include "transfer/strided.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/error.hpp>

#include "core/overlap.hpp"
#include "core/profiled.hpp"
#include "core/sizes.hpp"
#include "core/stream_state.hpp"
#include "cpu/pack.hpp"
#include "cpu/workers.hpp"
#include "memory/block.hpp"
#include "transfer/batch.hpp"
#include "transfer/order.hpp"
#include "transfer/transfer.hpp"

namespace tonnage::transfer {
namespace {

using detail::Packing;
using detail::Strided;
using detail::StridedPair;

constexpr std::size_t packing_buffer_bytes = 32 * detail::mib;
constexpr std::size_t packing_task_bytes = 256 * detail::kib;

/// One side of a copy, piece by piece. Where it is no span, the pieces pass through a buffer.
class Side {
 public:
  /// `order` is the stream that the call follows, and `queued` says whether the caller gave it.
  Side(const Strided& elements, const Stream& order, bool queued)
      : elements_(elements),
        span_(detail::as_span(elements)),
        order_(order),
        worker_(elements.extent.device().is_cuda() ||
                        (elements.extent.device() == Device::pinned() && queued)
                    ? order.device()
                    : Device::cpu()) {}

  const std::optional<Span>& span() const { return span_; }

  /// Whether `pack` can reach `other` as it lies.
  bool packs_into(const std::optional<Span>& other) const {
    return !span_ && other && other->is_contiguous() && other->device() == worker_ &&
           other->dtype() == elements_.extent.dtype();
  }

  /// Where a piece is read or written. No piece is larger than the first.
  Span place(std::size_t first, std::size_t size) {
    if (span_) {
      return span_->subspan(first, size);
    }
    const DType dtype = elements_.extent.dtype();
    if (!buffer_) {
      buffer_.emplace(default_allocator(worker_), size * element_size(dtype), order_);
    }
    return {buffer_->data(), size, dtype, worker_};
  }

  void pack(Packing::Way way, const Span& packed, std::size_t first) const {
    if (span_) {
      return;
    }
    if (worker_.is_cuda()) {
      detail::backend().pack({way, packed, elements_, first}, detail::native(order_));
      return;
    }
    wait_for(order_);
    const std::size_t step = packing_task_bytes / element_size(packed.dtype());
    cpu::parallel_for(
        detail::divide_up(packed.size(), step), cpu::thread_count(), [&](std::size_t task) {
          const std::size_t at = task * step;
          cpu::pack(
              {way, packed.subspan(at, std::min(step, packed.size() - at)), elements_, first + at});
        });
  }

 private:
  const Strided& elements_;
  std::optional<Span> span_;
  const Stream& order_;
  Device worker_;
  std::optional<memory::Block> buffer_;
};

void copy_irregular(const StridedPair& pair, const Stream& stream) {
  const detail::Profiled scope("rearrange", pair.src.size * element_size(pair.src.extent.dtype()));
  const Stream order = stream_for(pair.dst.extent.device(), pair.src.extent.device(), stream);
  Side dst(pair.dst, order, static_cast<bool>(stream));
  Side src(pair.src, order, static_cast<bool>(stream));
  if (src.packs_into(dst.span())) {
    src.pack(Packing::Way::gather, *dst.span(), 0);
  } else {
    const std::size_t step = packing_buffer_bytes / std::max(element_size(pair.dst.extent.dtype()),
                                                             element_size(pair.src.extent.dtype()));
    for (std::size_t first = 0; first < pair.dst.size; first += step) {
      const std::size_t size = std::min(step, pair.dst.size - first);
      const Span from = src.place(first, size);
      const Span to = dst.place(first, size);
      src.pack(Packing::Way::gather, from, first);
      copy(to, from, stream);
      dst.pack(Packing::Way::scatter, to, first);
    }
  }
  if (!stream) {
    wait_for(order);
  }
}

void check_irregular(const Span& dst, const Span& src, const Stream& stream) {
  if (detail::overlap(dst, src)) {
    throw ValueError(
        "can't copy between different layouts of the same memory; copy to other memory first");
  }
  if (dst.device().is_cuda() && src.device().is_cuda() && dst.device() != src.device()) {
    throw ValueError(fmt::format(
        "can't change the layout on the way from {} to {}; make both arrays contiguous first",
        src.device().name(), dst.device().name()));
  }
  stream_for(dst.device(), src.device(), stream);
}

}  // namespace

void copy_strided(std::vector<StridedPair> pairs, const Stream& stream) {
  std::vector<SpanPair> spans;  // Of an irregular side, its extent.
  std::vector<std::size_t> irregular;
  spans.reserve(pairs.size());
  for (StridedPair& pair : pairs) {
    try {
      pair = detail::simplified(std::move(pair));
      const auto dst = detail::as_span(pair.dst);
      const auto src = detail::as_span(pair.src);
      const SpanPair covered{dst.value_or(pair.dst.extent), src.value_or(pair.src.extent)};
      if (!dst || !src) {
        check_irregular(covered.dst, covered.src, stream);
        irregular.push_back(spans.size());
      }
      spans.push_back(covered);
    } catch (const ValueError& error) {
      if (pairs.size() == 1) {
        throw;
      }
      throw ValueError(fmt::format("copy {}: {}", spans.size(), error.what()));
    }
  }
  if (!irregular.empty()) {
    try {
      detail::refuse_overlaps(spans, "copy");
    } catch (const ValueError& error) {
      throw ValueError(fmt::format(
          "{}; an irregular layout counts with its gaps, so copy such arrays one by one",
          error.what()));
    }
  }
  for (const std::size_t index : irregular) {  // Emptied, so that the others keep their numbers.
    spans[index] = {spans[index].dst.subspan(0, 0), spans[index].src.subspan(0, 0)};
  }
  copy_many(spans, stream);
  for (const std::size_t index : irregular) {
    copy_irregular(pairs[index], stream);
  }
}

}  // namespace tonnage::transfer
