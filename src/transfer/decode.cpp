#include "transfer/decode.hpp"

#include <algorithm>

#include "core/scratch.hpp"
#include "core/stream_state.hpp"
#include "cpu/decode.hpp"
#include "memory/block.hpp"
#include "memory/defaults.hpp"
#include "transfer/decode_plan.hpp"
#include "transfer/host.hpp"
#include "transfer/staging.hpp"

namespace tonnage::transfer {
namespace {

/// It stays in a core's second-level cache, and holds any one row's scales.
constexpr std::size_t host_plane_bytes = 768 * detail::kib;

void fetch_planes(Decoding& part, std::byte* buffer, std::uintptr_t address, PlaneOrder order,
                  const Context& context) {
  for (const Move& move : stage_planes(part, buffer, address, order)) {
    move_to_host(move, context, cpu::Stores::cached);
  }
}

}  // namespace

void decode_to_host(const Move& move, const Context& context, cpu::Stores stores) {
  const Decoding whole(move);
  if (whole.weight.codes.file == 0 && whole.weight.scales.cell_bytes == 0) {
    cpu::decode(whole, stores);  // Blocks in memory are read where they lie.
    return;
  }
  const detail::Scratch buffer = detail::scratch(std::min(host_plane_bytes, staged_bytes(whole)));
  for (Decoding& part : cut_to_fit(whole, host_plane_bytes, PlaneOrder::by_rows)) {
    fetch_planes(part, buffer.get(), detail::address(buffer.get()), PlaneOrder::by_rows, context);
    cpu::decode(part, stores);
  }
}

void decode_to_gpu(const Stage& stage, const Context& context) {
  const std::vector<DecodeChunk> chunks = plan_decoding(stage.moves, slot_bytes);
  const std::size_t twin_bytes =
      std::ranges::max_element(chunks, {}, &DecodeChunk::staged_bytes)->staged_bytes;
  // With a stream of its own, the memory is free of earlier work without a wait for the program's.
  const Stream stream = detail::stream_without_kernels(stage.dst);
  const memory::Block twins(memory::scratch_allocator(stage.dst),
                            std::min(chunks.size(), max_slots) * twin_bytes, stream);
  stream.synchronize();
  Slot::make_ahead(std::min(chunks.size(), 2 * os::thread_count()), stage.dst.index());

  StagedWork work(stage.dst.index());
  context.share_out(chunks.size(), max_slots / 2, [&](std::size_t number) {
    DecodeChunk chunk = chunks[number];
    {
      Slot slot = Slot::acquire(work.device());
      std::byte* const twin =
          twins.data() + (chunks.size() <= max_slots ? number : slot.number()) * twin_bytes;
      std::size_t used = 0;
      for (Decoding& part : chunk.parts) {
        fetch_planes(part, slot.data() + used, detail::address(twin + used), PlaneOrder::as_stored,
                     context);
        used += staged_bytes(part);
      }
      const detail::StreamRef queue = slot.choose_stream(Carrier::kernel);
      detail::backend().run(
          detail::flat_move(Span(twin, used, DType::uint8, stage.dst),
                            Span(slot.data(), used, DType::uint8, Device::pinned())),
          queue);
      for (const Decoding& part : chunk.parts) {
        detail::backend().decode(part, queue);
      }
      slot.submit(work);
    }
    context.count(chunk.source_bytes);
  });
  work.finish();
}

}  // namespace tonnage::transfer
