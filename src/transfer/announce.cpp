#include "transfer/announce.hpp"

#include <algorithm>
#include <iterator>
#include <tonnage/interop/sizes.hpp>
#include <vector>

#include "transfer/decode_plan.hpp"
#include "transfer/interleaved.hpp"

namespace tonnage::transfer {
namespace {

/// A large weight's planes are announced in turns of this size, since each tile needs them all.
constexpr std::size_t announced_weight_bytes = 32 * detail::mib;

void announce(Move move, const Context& context) {
  std::vector<Move> parts;
  if (move.src.quantised != nullptr) {
    for (Decoding& part :
         cut_to_fit(Decoding(move), announced_weight_bytes, PlaneOrder::as_stored)) {
      std::ranges::move(stage_planes(part, nullptr, 0, PlaneOrder::as_stored),
                        std::back_inserter(parts));
    }
  } else if (move.src.joined != nullptr) {
    cut_into_boxes(move, parts);
  } else if (move.src.file != 0) {
    // A move onto its own source has the source's order, and its longest runs.
    move.dst = {.start = move.src.start, .dtype = move.src.dtype};
    for (detail::MoveAxis& axis : move.axes) {
      axis.dst_stride = axis.src_stride;
      axis.length = axis.src_stride == 0 ? 1 : axis.length;
    }
    move.normalise();
    const io::Source& source = *context.sources.at(move.src.file);
    for_each_run(move, [&](std::uintptr_t /*dst*/, std::uintptr_t src, std::size_t count) {
      source.expect({src, src + count * element_size(move.src.dtype)});
    });
  }
  for (Move& part : parts) {
    announce(std::move(part), context);
  }
}

}  // namespace

void announce_reads(const Plan& plan, const Context& context) {
  if (!context.any_source(&io::Pace::is_remote)) {
    return;
  }
  for (const Stage& stage : plan.stages) {
    if (stage.route == Route::interleaved) {
      context.sources.at(stage.moves.front().src.file)->expect(interleaved_range(stage));
      continue;
    }
    for (const Move& move : stage.moves) {
      announce(move, context);
    }
  }
}

}  // namespace tonnage::transfer
