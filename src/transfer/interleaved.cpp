#include "transfer/interleaved.hpp"

#include <algorithm>
#include <span>
#include <tonnage/interop/sizes.hpp>
#include <tuple>

#include "core/overlap.hpp"
#include "core/scratch.hpp"
#include "transfer/host.hpp"
#include "transfer/pipeline.hpp"
#include "transfer/write.hpp"

namespace tonnage::transfer {
namespace {

using detail::ByteRange;

ByteRange extent_of(const Move& move) { return bounds_of(move, Role::src); }

/// A move that quantises doesn't count, because a band would cut its cells. Nor does one into a
/// reversed view, which goes backwards through its source.
bool leaves_gaps(const Move& move) {
  return move.src.file != 0 && move.src.file != detail::Side::in_tensor && !move.is_flat() &&
         !move.is_indexed() && !move.src.is_big_endian && move.dst.quantised == nullptr &&
         std::ranges::none_of(move.axes, [](const auto& axis) { return axis.src_stride < 0; }) &&
         extent_of(move).size() / 3 >= move.src_bytes() / 2;
}

/// The bytes that reading the move alone is worth. A call costs about as much as a page.
std::size_t cost_alone(const Move& move) {
  const std::size_t runs = move.src_bytes() / run_bytes(move, Role::src);
  return std::min(extent_of(move).size(), move.src_bytes() + runs * 4 * detail::kib);
}

/// Moves can share a group if these are equal. No element then lies across two bands.
auto kind_of(const Move& move) {
  const std::size_t element = element_size(move.src.dtype);
  return std::tuple(move.src.file, element, move.src.start % element, move.dst.file != 0,
                    move.dst.device.is_cuda() ? move.dst.device.index() : -1);
}

}  // namespace

std::vector<Stage> take_interleaved(std::vector<Move>& moves) {
  std::vector<Move*> sparse;
  for (Move& move : moves) {
    if (leaves_gaps(move)) {
      sparse.push_back(&move);
    }
  }
  std::ranges::sort(sparse, {},
                    [](const Move* move) { return std::tuple(kind_of(*move), move->src.start); });
  std::vector<Stage> stages;
  for (auto first = sparse.begin(), end = first; first != sparse.end(); first = end) {
    ByteRange range = extent_of(**first);
    std::size_t cost = 0;
    for (;
         end != sparse.end() && kind_of(**end) == kind_of(**first) && (*end)->src.start < range.end;
         ++end) {
      range = range.joined(extent_of(**end));
      cost += cost_alone(**end);
    }
    if (cost >= detail::mib && cost / 7 >= range.size() / 4) {
      Stage& stage =
          stages.emplace_back(Stage{Route::interleaved, (*first)->dst.device, Device::cpu()});
      for (Move* const move : std::span(first, end)) {
        stage.moves.push_back(std::exchange(*move, {}));
      }
    }
  }
  if (!stages.empty()) {
    std::erase_if(moves, [](const Move& move) { return move.axes.empty(); });
  }
  return stages;
}

ByteRange interleaved_range(const Stage& stage) {
  ByteRange range = extent_of(stage.moves.front());
  for (const Move& move : stage.moves) {
    range = range.joined(extent_of(move));
  }
  return range;
}

void read_interleaved(const Stage& stage, const Context& context) {
  const Move& first = stage.moves.front();
  const ByteRange range = interleaved_range(stage);
  // A move's part must be worth its planning, and the band should stay in the processor's caches.
  const std::size_t band_bytes =
      std::clamp(stage.moves.size() * 16 * detail::kib, 8 * detail::mib, 64 * detail::mib);
  const detail::Scratch buffer = detail::scratch(std::min(band_bytes, range.size()));
  const detail::Side in_buffer = detail::side_of(buffer.get(), DType::uint8, Device::cpu());
  const Context uncounted(context.ordering, nullptr, context.sources);
  Context from_memory = context;
  from_memory.sources.clear();

  for (std::uint64_t begin = range.begin; begin < range.end; begin += band_bytes) {
    const ByteRange band{begin, std::min(range.end, begin + band_bytes)};
    const detail::Side in_source = in_file(first.src.file - 1, begin, DType::uint8);
    run_on_host(make_stage(Route::host, {flat_move(in_buffer, in_source, band.size())}), uncounted);
    std::vector<Move> parts;
    for (const Move& move : stage.moves) {
      add_parts_within(move, Role::src, band, parts);
    }
    for (Move& part : parts) {
      part.src =
          detail::side_of(buffer.get() + (part.src.start - begin), part.src.dtype, Device::cpu());
    }
    if (parts.empty()) {
      continue;
    }
    if (first.dst.file != 0) {
      write(make_stage(Route::write, std::move(parts)), from_memory);
    } else if (stage.dst.is_cuda()) {
      upload(make_stage(Route::upload, std::move(parts)), from_memory);
    } else {
      run_on_host(make_stage(Route::host, std::move(parts)), from_memory);
    }
  }
}

}  // namespace tonnage::transfer
