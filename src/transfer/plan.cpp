#include "transfer/plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/error.hpp>

#include "core/overlap.hpp"
#include "core/sizes.hpp"
#include "cpu/workers.hpp"

namespace tonnage::transfer {
namespace {

/// Up to here, a copy is over before the pipeline would have begun.
constexpr std::size_t small_bytes = 32 * detail::kib;
/// Up to here, the driver's own upload is over before workers have woken and caught up.
constexpr std::size_t direct_upload_bytes = 4 * detail::mib;
/// From here, and with this many threads, the host narrows faster than the link carries.
constexpr std::size_t outrun_link_bytes = 64 * detail::mib;
constexpr std::size_t outrun_link_threads = 12;

std::size_t bytes(const Request& request, const Endpoint& side) {
  return request.size * element_size(side.dtype);
}

/// Whether the bytes can move as they lie.
bool is_plain(const Request& request) {
  return request.dst.dtype == request.src.dtype && request.dst.contiguous && request.src.contiguous;
}

Route plan_overlap(const Request& request) {
  const auto& [dst, src] = std::tie(request.dst, request.src);
  if (dst.dtype != src.dtype) {
    throw ValueError(fmt::format(
        "can't convert {} to {} between ranges that overlap; copy to other memory first",
        name(src.dtype), name(dst.dtype)));
  }
  if (request.overlap == Overlap::same_elements) {
    return Route::nothing;
  }
  const bool queued =
      request.has_stream && dst.device == Device::pinned() && src.device == dst.device;
  return dst.device.is_cuda() || queued ? Route::bounce : Route::memmove;
}

Route plan_across_link(const Request& request, const Endpoint& host, const Endpoint& gpu) {
  const bool converts = host.dtype != gpu.dtype;
  if (host.device == Device::pinned()) {
    if (!converts) {
      return is_plain(request) ? Route::direct : Route::kernel;
    }
    const bool host_is_faster = link_dtype(host.dtype, gpu.dtype) == gpu.dtype &&
                                bytes(request, host) >= outrun_link_bytes &&
                                request.threads >= outrun_link_threads;
    return !request.has_stream && host_is_faster ? Route::staged : Route::kernel;
  }
  const bool plain_upload = !converts && request.dst.device.is_cuda();
  if (request.in_batch || !host.contiguous || !gpu.contiguous ||
      std::max(bytes(request, host), bytes(request, gpu)) >
          (plain_upload ? direct_upload_bytes : small_bytes)) {
    return Route::staged;
  }
  return converts ? Route::small : Route::direct;
}

}  // namespace

Request describe(const Span& dst, const Span& src, bool has_stream) {
  if (dst.size() != src.size()) {
    detail::refuse_sizes(dst.size(), src.size());
  }
  const bool same_start = dst.writable_data() == src.data();
  Request request{{dst.dtype(), dst.device(), dst.is_contiguous()},
                  {src.dtype(), src.device(), src.is_contiguous()},
                  dst.size(),
                  has_stream,
                  cpu::thread_count()};
  if (detail::overlap(dst, src)) {
    request.overlap = same_start && is_plain(request) ? Overlap::same_elements : Overlap::partial;
  }
  return request;
}

Route plan_copy(const Request& request) {
  const auto& [dst, src] = std::tie(request.dst, request.src);
  if (request.size == 0) {
    return Route::nothing;
  }
  if (request.overlap != Overlap::none) {
    return plan_overlap(request);
  }
  if (dst.device.is_cuda() && src.device.is_cuda()) {
    if (is_plain(request)) {
      return Route::direct;
    }
    return dst.device == src.device ? Route::kernel : Route::bounce;
  }
  if (dst.device.is_cuda()) {
    return plan_across_link(request, src, dst);
  }
  if (src.device.is_cuda()) {
    return plan_across_link(request, dst, src);
  }
  const bool both_pinned = dst.device == Device::pinned() && src.device == Device::pinned();
  return both_pinned && request.has_stream ? Route::kernel : Route::host;
}

}  // namespace tonnage::transfer
