#include "storage/decompress.hpp"

#include <fmt/format.h>

#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/storage.hpp>

#include "core/stream_state.hpp"
#include "cpu/lossless.hpp"
#include "transfer/order.hpp"
#include "transfer/run.hpp"

namespace tonnage::detail {
namespace {

lossless::Expansion expansion_of(const PackedBlock& block, void* dst,
                                 const std::optional<Span>& rows) {
  const std::size_t size = block.packing.size();
  return {.encoded = codecs::bytes_at(block.start),
          .size = size,
          .row_size = rows ? size / block.packing.shape[0] : size,
          .rows = rows ? static_cast<const std::int64_t*>(rows->data()) : nullptr,
          .row_count = rows ? rows->size() : 1,
          .dst = static_cast<std::uint16_t*>(dst)};
}

/// Decodes to contiguous bfloat16 beside the block. `stream` is the block's GPU's, if it has one.
void decompress_beside(const PackedBlock& block, void* dst, const Indices* rows,
                       const Stream& stream) {
  const auto indices =
      rows != nullptr ? std::optional(Span(rows->data(), rows->size())) : std::nullopt;
  if (!block.device.is_cuda()) {
    cpu::decode_lossless(expansion_of(block, dst, indices));
  } else if (indices) {
    const Storage on_gpu(*indices, DType::int64, block.device, stream);
    launch_decompress(block, dst, on_gpu.span(), stream);
  } else {
    launch_decompress(block, dst, {}, stream);
  }
}

/// `queue` is the stream of the block's GPU, or of the destination's if the block is on the host.
void queue_decompress(const PackedBlock& block, const Elements& dst, const Indices* rows,
                      const Stream& queue) {
  const Device device = block.device.is_cuda() ? block.device : Device::cpu();
  if (!device.is_cuda() && dst.side.device.is_cuda() && rows == nullptr) {
    const Storage sent(Span(codecs::bytes_at(block.start), block.packing.bytes, block.device),
                       DType::uint8, dst.side.device, queue);  // The stored bytes are the fewer.
    queue_decompress({block.packing, address(sent.data()), dst.side.device}, dst, rows, queue);
    return;
  }
  if (!device.is_cuda()) {
    transfer::wait_for(queue);
  }
  const bool is_beside = device.is_cuda() ? dst.side.device == device : !dst.side.device.is_cuda();
  if (is_beside && dst.side.dtype == DType::bfloat16 && dst.is_contiguous()) {
    decompress_beside(block, pointer_to(dst.side.start), rows, queue);
    return;
  }
  const Storage buffer(dst.size, DType::bfloat16, device, device.is_cuda() ? queue : Stream());
  decompress_beside(block, buffer.data(), rows, queue);
  transfer::Batch batch;
  batch.add(dst, Elements(buffer.span()));
  transfer::run(transfer::plan_here(std::move(batch), queue), {{queue}});
}

}  // namespace

void decompress(const PackedBlock& block, const Elements& dst, const Indices* rows,
                const Stream& stream) {
  Stream queue = transfer::stream_for(dst.side.device, block.device, stream);
  const Device gpu = block.device.is_cuda() ? block.device : dst.side.device;
  if (gpu.is_cuda() && queue.device() != gpu) {
    queue.synchronize();
    queue = Stream::legacy(gpu);
  }
  queue_decompress(block, dst, rows, queue);
  if (queue != stream) {
    transfer::wait_for(queue);
  }
}

void launch_decompress(const PackedBlock& block, void* dst, const std::optional<Span>& rows,
                       const Stream& stream) {
  if (block.start % lossless::alignment != 0) {
    throw ValueError(fmt::format("a compressed weight on a GPU must be aligned to {} bytes",
                                 lossless::alignment));
  }
  backend().decode_lossless(expansion_of(block, dst, rows), native(stream));
}

}  // namespace tonnage::detail
