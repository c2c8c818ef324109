#include "transfer/transfer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <tonnage/error.hpp>

#include "core/cleanup.hpp"
#include "core/sizes.hpp"
#include "core/stream_state.hpp"
#include "cpu/workers.hpp"
#include "memory/block.hpp"
#include "transfer/host.hpp"
#include "transfer/pipeline.hpp"
#include "transfer/plan.hpp"

namespace tonnage::transfer {
namespace {

using detail::backend;

constexpr std::size_t bounce_bytes = 16 * detail::mib;

/// The stream that a call on these devices follows: the caller's, or else a legacy one. Pageable
/// memory alone needs none.
Stream choose_stream(Device dst, Device src, const Stream& stream) {
  const Device gpu = dst.is_cuda() ? dst : src;
  if (!stream) {
    if (dst == Device::cpu() && src == dst) {
      return {};
    }
    return Stream::legacy(gpu.is_cuda() ? gpu : Device::cuda());
  }
  if (gpu.is_cuda() && stream.device() != dst && stream.device() != src) {
    throw ValueError(fmt::format("the stream belongs to {}, but the memory is on {}",
                                 stream.device().name(), gpu.name()));
  }
  return stream;
}

/// Also refuses, before anything is queued, a call that would wait for a stream in a capture.
Stream stream_for(Device dst, Device src, const Stream& stream) {
  Stream order = choose_stream(dst, src, stream);
  const bool pageable = dst == Device::cpu() || src == Device::cpu();
  if (order && (pageable || detail::native(order).handle == detail::legacy_handle)) {
    detail::refuse_capture(order, "a call on pageable memory");
  }
  return order;
}

void wait_for(const Stream& stream) {
  if (stream) {
    stream.synchronize();
  }
}

void copy_small(const Span& dst, const Span& src, const Stream& stream) {
  const bool up = dst.device().is_cuda();
  const Span& gpu = up ? dst : src;
  const auto buffer =
      std::make_unique_for_overwrite<std::byte[]>(gpu.nbytes());  // NOLINT(*-c-arrays)
  const Span temporary(buffer.get(), gpu.size(), gpu.dtype());
  if (up) {
    stream.synchronize();  // Earlier work, such as a host callback, may write the source.
    cpu::convert(temporary, src);
  }
  backend().copy(up ? dst : temporary, up ? temporary : src, detail::native(stream));
  stream.synchronize();
  if (!up) {
    cpu::convert(dst, temporary);
  }
}

/// Each piece is read whole before it is written. Going backwards when the destination lies
/// higher keeps an overlap from overwriting what is still to be read.
void bounce(const Span& dst, const Span& src, const Stream& stream) {
  const DType dtype = stream.device() == dst.device() ? src.dtype() : dst.dtype();
  const std::size_t step = std::min(dst.size(), bounce_bytes / element_size(dtype));
  const memory::Block scratch(default_allocator(stream.device()), step * element_size(dtype),
                              stream);
  const bool backwards = detail::address(dst.data()) > detail::address(src.data());
  for (std::size_t done = 0; done < dst.size(); done += step) {
    const std::size_t size = std::min(step, dst.size() - done);
    const std::size_t first = backwards ? dst.size() - done - size : done;
    const Span middle(scratch.data(), size, dtype, stream.device());
    enqueue(middle, src.subspan(first, size), detail::native(stream));
    enqueue(dst.subspan(first, size), middle, detail::native(stream));
  }
}

/// Returns whether work may still be queued on the stream.
bool run(Route route, const Span& dst, const Span& src, const Stream& stream) {
  const Piece piece{dst, Source(src)};
  switch (route) {
    case Route::nothing:
      return false;
    case Route::direct:
      backend().copy(dst, src, detail::native(stream));
      return true;
    case Route::kernel:
      backend().convert(dst, src, detail::native(stream));
      return true;
    case Route::bounce:
      bounce(dst, src, stream);
      return true;
    case Route::small:
      copy_small(dst, src, stream);
      return false;
    case Route::memmove:
      wait_for(stream);
      std::memmove(dst.writable_data(), src.data(), dst.nbytes());
      return false;
    case Route::host:
    case Route::staged:
      wait_for(stream);
      if (dst.device().is_cuda()) {
        upload({&piece, 1}, dst.device().index());
      } else if (src.device().is_cuda()) {
        download(dst, src);
      } else {
        copy_on_host({&piece, 1});
      }
      return false;
  }
  return false;
}

Endpoint endpoint(const Span& span) {
  return {detail::address(span.data()), span.dtype(), span.device()};
}

}  // namespace

void copy(const Span& dst, const Span& src, const Stream& stream) {
  if (dst.size() != src.size()) {
    throw ValueError(fmt::format("can't copy {} elements into {}: the sizes must match", src.size(),
                                 dst.size()));
  }
  static_cast<void>(dst.writable_data());
  const Route route = plan_copy(
      {endpoint(dst), endpoint(src), dst.size(), static_cast<bool>(stream), cpu::thread_count()});
  const Stream order = stream_for(dst.device(), src.device(), stream);
  if (!stream && src.device().is_cuda() && src.device() != order.device()) {
    Stream::legacy(src.device()).synchronize();
  }
  const bool pageable = dst.device() == Device::cpu() || src.device() == Device::cpu();
  if (stream && route == Route::direct && src.device() == Device::cpu()) {
    stream.synchronize();  // The driver may read pageable memory at once.
  }
  if (run(route, dst, src, order) && (!stream || pageable)) {
    order.synchronize();
  }
}

void fill(const Span& dst, const Scalar& value, const Stream& stream) {
  const Scalar element = value.to(dst.dtype());
  const Stream order = stream_for(dst.device(), dst.device(), stream);
  if (dst.size() == 0) {
    return;
  }
  if (dst.device().is_cuda() || (dst.device() == Device::pinned() && stream)) {
    backend().fill(dst, element, detail::native(order));
    if (!stream) {
      order.synchronize();
    }
  } else {
    wait_for(order);
    fill_on_host(dst, element);
  }
}

void read(std::span<const Piece> pieces, Device device, const Stream& stream) {
  wait_for(stream_for(device, device, stream));
  if (device.is_cuda()) {
    upload(pieces, device.index());
  } else {
    copy_on_host(pieces);
  }
}

}  // namespace tonnage::transfer
