#include "transfer/bounce.hpp"

#include <algorithm>
#include <cstring>
#include <tonnage/interop/sizes.hpp>

#include "core/scratch.hpp"
#include "core/stream_state.hpp"
#include "cpu/permute.hpp"
#include "memory/block.hpp"
#include "memory/defaults.hpp"
#include "transfer/enqueue.hpp"
#include "transfer/pipeline.hpp"

namespace tonnage::transfer {
namespace {

constexpr std::size_t gpu_buffer_bytes = 16 * detail::mib;
constexpr std::size_t host_buffer_bytes = 256 * detail::kib;

/// Each piece is read whole before it is written. One that would overwrite the source of the next
/// waits until that is done. The next can't overwrite it in turn, as it lies higher still.
template <class Run>
void shift_through(const Shift& shift, const Span& buffer, Meter* meter, const Run& run) {
  const auto piece = [&](const Elements& side, std::size_t index) {
    const std::size_t first = index * buffer.size();
    return side.range(first, std::min(buffer.size(), side.size - first));
  };
  const auto copy = [&](const Elements& dst, const Elements& src) {
    std::vector<Move> moves;
    pair_up(dst, src, {}, moves);
    run(moves);
  };
  const std::size_t count = detail::divide_up(shift.dst.size, buffer.size());
  for (std::size_t waiting = 0, next = 1; next <= count; ++next) {
    const std::size_t first = next * buffer.size();
    if (next == count || shift.dst.address_of(first - 1) + element_size(buffer.dtype()) <=
                             shift.src.address_of(first)) {
      for (std::size_t index = next; index-- > waiting;) {
        const Elements src = piece(shift.src, index);
        const Elements middle(buffer.subspan(0, src.size));
        copy(middle, src);
        copy(piece(shift.dst, index), middle);
        if (meter != nullptr) {
          meter->add(src.size * element_size(buffer.dtype()));
        }
      }
      waiting = next;
    }
  }
}

/// Calls `run` with the two steps that take each tile through the buffer.
template <class Run>
void for_each_bounce(const Move& move, const Span& buffer, Role order, const Run& run) {
  const detail::Grid tiles(move, {buffer.size()});
  const detail::Side side = detail::side_of(buffer.data(), buffer.dtype(), buffer.device());
  for (std::size_t number = 0; number < tiles.count(); ++number) {
    const auto [in, out] = through_buffer(tiles.tile(move, number), side, order);
    run(in, out);
  }
}

}  // namespace

void run_shift(const Shift& shift, const Stream& stream, Meter* meter) {
  const DType dtype = shift.dst.side.dtype;
  const std::size_t element = element_size(dtype);
  const std::size_t size =
      std::min(shift.dst.size, (stream ? gpu_buffer_bytes : host_buffer_bytes) / element);
  if (size == 0) {
    return;
  }
  if (stream) {
    const memory::Block buffer(memory::scratch_allocator(stream.device()), size * element, stream);
    shift_through(shift, Span(buffer.data(), size, dtype, stream.device()), meter,
                  [&](std::span<const Move> moves) {
                    enqueue(moves, detail::native(stream));
                    wait_for(meter != nullptr ? stream : Stream());
                  });
  } else if (meter == nullptr && shift.dst.is_contiguous() && shift.src.is_contiguous()) {
    std::memmove(detail::pointer_to(shift.dst.address_of(0)),
                 detail::pointer_to(shift.src.address_of(0)), shift.dst.size * element);
  } else {
    const detail::Scratch buffer = detail::scratch(size * element);
    shift_through(shift, Span(buffer.get(), size, dtype), meter, [](std::span<const Move> moves) {
      for (const Move& move : moves) {
        cpu::run(move);
      }
    });
  }
}

// The stream's GPU converts, and the other one's side goes by the copy engines.
void run_between_peers(const Move& move, const Stream& stream) {
  if (move.is_plain()) {
    enqueue_runs(move, detail::native(stream));
    return;
  }
  const bool pulls = stream.device() == move.dst.device;
  const DType dtype = pulls ? move.src.dtype : move.dst.dtype;
  const std::size_t size = std::min(move.size(), gpu_buffer_bytes / element_size(dtype));
  const memory::Block buffer(memory::scratch_allocator(stream.device()), size * element_size(dtype),
                             stream);
  for_each_bounce(move, Span(buffer.data(), size, dtype, stream.device()),
                  pulls ? Role::src : Role::dst, [&](const Move& in, const Move& out) {
                    const detail::StreamRef queue = detail::native(stream);
                    pulls ? enqueue_runs(in, queue) : enqueue({&in, 1}, queue);
                    pulls ? enqueue({&out, 1}, queue) : enqueue_runs(out, queue);
                  });
}

void relay(const Move& move) {
  const DType dtype = link_dtype(move.src.dtype, move.dst.dtype);
  const std::size_t size = std::min(move.size(), gpu_buffer_bytes / element_size(dtype));
  const detail::Scratch buffer = detail::scratch(size * element_size(dtype));
  for_each_bounce(move, Span(buffer.get(), size, dtype), Role::dst,
                  [](const Move& in, const Move& out) {
                    download(make_stage(Route::download, {in}), {});
                    upload(make_stage(Route::upload, {out}), {});
                  });
}

}  // namespace tonnage::transfer
