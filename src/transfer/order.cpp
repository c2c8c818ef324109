#include "transfer/order.hpp"

#include <fmt/format.h>

#include <tonnage/error.hpp>

#include "core/stream_state.hpp"

namespace tonnage::transfer {
namespace {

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

}  // namespace

Stream stream_for(Device dst, Device src, const Stream& stream) {
  Stream order = choose_stream(dst, src, stream);
  const bool pageable = dst == Device::cpu() || src == Device::cpu();
  if (order && (pageable || detail::native(order).handle == detail::legacy_handle)) {
    detail::refuse_capture(order, "a call on pageable memory");
  }
  return order;
}

void wait_for_other_gpu(Device dst, Device src, const Stream& stream) {
  if (!stream && dst.is_cuda() && src.is_cuda() && dst != src) {
    Stream::legacy(src).synchronize();
  }
}

}  // namespace tonnage::transfer
