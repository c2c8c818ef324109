#include "transfer/enqueue.hpp"

#include <algorithm>
#include <tonnage/interop/tools.hpp>

#include "core/stream_state.hpp"
#include "encodings/quantised.hpp"

namespace tonnage::transfer {

using detail::backend;
using detail::Move;

void enqueue(std::span<const Move> moves, detail::StreamRef stream) {
  const auto can_be_listed = [](const Move& move) {
    return move.is_flat() && move.src.quantised == nullptr &&
           std::max(move.dst_bytes(), move.src_bytes()) <= detail::max_listed_bytes;
  };
  for (auto next = moves.begin(); next != moves.end();) {
    if (const auto end = std::find_if_not(next, moves.end(), can_be_listed); end - next > 1) {
      backend().run_list({next, end}, stream);
      next = end;
      continue;
    }
    const Move& move = *next++;
    if (move.src.quantised != nullptr) {
      backend().decode(detail::Decoding(move), stream);
      continue;
    }
    const bool on_host = !move.dst.device.is_cuda() && !move.src.device.is_cuda();
    move.is_plain() && !on_host ? backend().copy(move, stream) : backend().run(move, stream);
  }
}

void enqueue_runs(const Move& move, detail::StreamRef stream) {
  Move run = flat_move(move.dst, move.src, 1);
  for_each_run(move, [&](std::uintptr_t dst, std::uintptr_t src, std::size_t count) {
    run.dst.start = dst;
    run.src.start = src;
    run.axes[0].length = count;
    backend().copy(run, stream);
  });
}

}  // namespace tonnage::transfer

void tonnage::detail::driver_copy(const Span& dst, const Span& src, const Stream& stream) {
  backend().copy(flat_move(dst, src), native(stream));
}
