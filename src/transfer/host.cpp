#include "transfer/host.hpp"

#include <vector>

#include "cpu/permute.hpp"
#include "encodings/quantised.hpp"
#include "os/workers.hpp"
#include "transfer/decode.hpp"
#include "transfer/read.hpp"

namespace tonnage::transfer {

void move_to_host(const Move& move, const Context& context, cpu::Stores stores) {
  if (move.src.quantised != nullptr) {
    decode_to_host(move, context, stores);
    return;
  }
  if (move.src.joined != nullptr) {
    std::vector<Move> parts;
    cut_into_boxes(move, parts);
    for (const Move& part : parts) {
      move_to_host(part, context, stores);
    }
    return;
  }
  move.src.file != 0 ? read_from_file(*context.sources.at(move.src.file), move, stores)
                     : cpu::run(move, stores);
}

void run_on_host(const Stage& stage, const Context& context) {
  const cpu::Stores stores = cpu::stores_for(stage.bytes_written());
  context.share_out(stage.chunks.size(), SIZE_MAX, [&](std::size_t chunk) {
    for (const Tile& tile : stage.chunks[chunk]) {
      move_to_host(stage.chunks.move_of(tile, stage.moves), context, stores);
    }
    context.count(stage, chunk);
  });
}

// A fill is cut as a copy of as many elements would be.
void fill_on_host(const Span& dst, const Scalar& value) {
  const detail::Side side{.dtype = dst.dtype()};
  const Stage stage = make_stage(Route::host, {flat_move(side, side, dst.size())});
  os::parallel_for(stage.chunks.size(), os::thread_count(), [&](std::size_t chunk) {
    const Tile& tile = stage.chunks[chunk].front();
    cpu::fill(dst.subspan(tile.first, tile.size), value, cpu::stores_for(dst.nbytes()));
  });
}

}  // namespace tonnage::transfer
