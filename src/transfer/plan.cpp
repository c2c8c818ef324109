#include "transfer/plan.hpp"

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <tonnage/interop/sizes.hpp>

#include "encodings/quantised.hpp"
#include "transfer/interleaved.hpp"
#include "transfer/staging.hpp"

namespace tonnage::transfer {
namespace {

using detail::kib;
using detail::mib;

/// Up to here, a copy is over before the pipeline would have begun.
constexpr std::size_t small_bytes = 32 * kib;
/// Up to here, the driver's own upload is over before workers have woken and caught up.
constexpr std::size_t driver_upload_bytes = 4 * mib;
/// From here, and with this many threads, the host narrows faster than the link carries.
constexpr std::size_t outrun_link_bytes = 64 * mib;
constexpr std::size_t outrun_link_threads = 12;
/// A kernel that reaches over the link for shorter runs leaves most of each packet empty.
constexpr std::size_t link_run_bytes = 64;

DType wider_dtype(const Move& move) {
  return element_size(move.dst.dtype) > element_size(move.src.dtype) ? move.dst.dtype
                                                                     : move.src.dtype;
}

/// A thread holds a tile of this many as float32 while it quantises.
constexpr std::size_t quantised_tile_numbers = mib;

/// The host's side of a staged tile gets runs this many times as long as the GPU's.
constexpr std::size_t host_weight = 16;
/// With the largest, threads seldom fault on the same huge page, which both would then clear.
constexpr ChunkRule host_chunks{lone_host_bytes, 8 * mib, wider_dtype};
/// With larger ones, a thread's two slots no longer stay in the caches. Whole slots gain 3% on an
/// idle host, and lose a quarter of a load's speed on a busy one.
constexpr ChunkRule upload_chunks{slot_bytes / 4, slot_bytes / 2, link_dtype, Role::src,
                                  host_weight};
/// A long read gains nothing by small chunks at its ends, and one of many parts only loses.
constexpr std::size_t long_read_bytes = 16 * mib;
constexpr ChunkRule long_read_chunks{slot_bytes / 2, slot_bytes / 2, link_dtype, Role::src,
                                     host_weight};
/// A read of columns also reads the gaps between them, so a short one needs more threads.
constexpr std::size_t short_read_bytes = 4 * mib;
constexpr ChunkRule short_column_chunks{slot_bytes / 16, slot_bytes / 16, link_dtype, Role::src,
                                        host_weight};
/// With smaller chunks, the calls to the driver cost more than the bytes.
constexpr ChunkRule download_chunks{slot_bytes / 2, slot_bytes, link_dtype, Role::dst, host_weight};
/// Up to here, a download would have too few of those to share out, and takes smaller ones.
constexpr std::size_t short_download_bytes = 4 * mib;
constexpr ChunkRule short_download_chunks{slot_bytes / 4, slot_bytes / 4, link_dtype, Role::dst,
                                          host_weight};

auto place_in_files(const Move& move) {
  const detail::Side& side = move.src;
  return side.quantised != nullptr
             ? std::tuple(side.quantised->codes.file, side.quantised->codes.start, side.start)
             : std::tuple(side.file, side.start, side.start);
}

Route route_across_link(const Move& move, const Machine& machine, bool is_alone) {
  const bool up = move.dst.device.is_cuda();
  const Route staged = up ? Route::upload : Route::download;
  const detail::Side& host = up ? move.src : move.dst;
  if (host.device == Device::pinned()) {
    const bool host_is_faster = link_dtype(move) != host.dtype &&
                                move.size() * element_size(host.dtype) >= outrun_link_bytes &&
                                machine.threads >= outrun_link_threads;
    const bool is_scattered = !move.is_flat() && move.src_bytes() > small_bytes &&
                              run_bytes(move, up ? Role::src : Role::dst) < link_run_bytes;
    return !machine.has_stream && (host_is_faster || is_scattered) ? staged : Route::queued;
  }
  const bool needs_buffer = move.converts() || host.file != 0;
  if (!is_alone || !move.is_flat() ||
      std::max(move.dst_bytes(), move.src_bytes()) >
          (up && !needs_buffer ? driver_upload_bytes : small_bytes)) {
    return staged;
  }
  return needs_buffer ? Route::small : Route::driver;
}

const ChunkRule& rule_for_upload(const Stage& stage) {
  const Move& first = stage.moves[0];
  if (first.src.file == 0) {
    return upload_chunks;
  }
  const std::size_t bytes = stage.bytes_written();
  return bytes >= long_read_bytes                        ? long_read_chunks
         : bytes <= short_read_bytes && !first.is_flat() ? short_column_chunks
                                                         : upload_chunks;
}

}  // namespace

std::size_t run_bytes(const Move& move, Role role) {
  const detail::Side& side = role == Role::dst ? move.dst : move.src;
  std::ptrdiff_t bytes = side.element_bytes();
  for (const std::size_t at : fastest_first(move, role)) {
    const detail::MoveAxis& axis = move.axes[at];
    if ((role == Role::dst ? axis.dst_stride : axis.src_stride) != bytes ||
        (at == 0 && side.rows != nullptr)) {
      break;
    }
    bytes *= static_cast<std::ptrdiff_t>(axis.length);
  }
  return static_cast<std::size_t>(bytes);
}

std::size_t Stage::bytes_written() const {
  std::size_t bytes = 0;
  for (const Move& move : moves) {
    bytes += move.dst_bytes();
  }
  return bytes;
}

std::size_t Stage::source_bytes(std::size_t first, std::size_t end) const {
  std::size_t bytes = 0;
  for (std::size_t chunk = first; chunk < end; ++chunk) {
    for (const Tile& tile : chunks[chunk]) {
      bytes += tile.size * element_size(moves[tile.move].src.dtype);
    }
  }
  return bytes;
}

Route choose_route(const Move& move, const Machine& machine, bool is_alone) {
  const Device dst = move.dst.device;
  const Device src = move.src.device;
  if (move.dst.file != 0) {
    return move.dst.quantised != nullptr ? Route::quantise : Route::write;
  }
  if (move.src.quantised != nullptr && !src.is_cuda()) {
    return !dst.is_cuda()                           ? Route::host
           : detail::gpu_decodes_to(move.dst.dtype) ? Route::decode
                                                    : Route::upload;
  }
  if (dst.is_cuda() && src.is_cuda()) {
    if (dst == src) {
      return Route::queued;
    }
    return move.has_runs() && !move.is_indexed() ? Route::peer : Route::relay;
  }
  if (dst.is_cuda() || src.is_cuda()) {
    return route_across_link(move, machine, is_alone);
  }
  const bool both_pinned = dst == Device::pinned() && src == Device::pinned();
  return both_pinned && machine.has_stream ? Route::queued : Route::host;
}

Stage make_stage(Route route, std::vector<Move> moves) {
  Stage stage{route, moves.front().dst.device, moves.front().src.device, std::move(moves)};
  if (route == Route::host) {
    stage.chunks = Chunks(stage.moves, host_chunks);
  } else if (route == Route::upload) {
    stage.chunks = Chunks(stage.moves, rule_for_upload(stage));
  } else if (route == Route::download) {
    stage.chunks =
        Chunks(stage.moves, stage.bytes_written() <= short_download_bytes ? short_download_chunks
                                                                          : download_chunks);
  } else if (route == Route::write) {
    stage.chunks = Chunks::of_files(stage.moves, detail::page_bytes);
  } else if (route == Route::quantise) {
    stage.chunks = Chunks::of_cells(stage.moves, quantised_tile_numbers);
  }
  return stage;
}

Plan plan(Batch batch, const Machine& machine) {
  batch.finish();
  if (!batch.moves.empty() && batch.moves[0].src.file != 0 && batch.moves[0].dst.file == 0 &&
      !std::ranges::is_sorted(batch.moves, {}, place_in_files)) {
    std::ranges::sort(batch.moves, {}, place_in_files);
  }
  Plan plan{{}, std::move(batch.shifts), std::move(batch.indices)};
  for (const Shift& shift : plan.shifts) {
    plan.bytes += shift.src.size * element_size(shift.src.side.dtype);
  }
  for (const Move& move : batch.moves) {
    plan.bytes += move.src_bytes();
  }
  std::vector<Stage> interleaved =
      batch.writes_in_order ? std::vector<Stage>() : take_interleaved(batch.moves);
  std::vector<Stage>& stages = plan.stages;
  std::vector<std::uint32_t> stage_of(batch.moves.size());
  for (std::size_t at = 0; at < batch.moves.size(); ++at) {
    Move& move = batch.moves[at];
    move.src.shares_gaps = move.src.file != 0 && move.permutes();
    const Route route = choose_route(move, machine, batch.moves.size() == 1);
    // The neighbours in a file are written together, wherever they come from.
    const auto stage = std::find_if(stages.begin(), stages.end(), [&](const Stage& each) {
      return each.route == route && each.dst == move.dst.device &&
             (each.src == move.src.device || writes_files(route));
    });
    stage_of[at] = static_cast<std::uint32_t>(stage - stages.begin());
    if (stage == stages.end()) {
      stages.push_back({route, move.dst.device, move.src.device});
    }
  }
  if (stages.size() == 1) {
    stages[0].moves = std::move(batch.moves);
  }
  for (std::size_t at = 0; stages.size() > 1 && at < stage_of.size(); ++at) {
    stages[stage_of[at]].moves.push_back(std::move(batch.moves[at]));
  }
  for (Stage& stage : stages) {
    stage = make_stage(stage.route, std::move(stage.moves));
  }
  std::ranges::move(interleaved, std::back_inserter(stages));
  std::ranges::sort(stages, {}, &Stage::route);
  return plan;
}

}  // namespace tonnage::transfer
