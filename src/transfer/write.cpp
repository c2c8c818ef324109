#include "transfer/write.hpp"

#include <map>
#include <vector>

#include "core/scratch.hpp"
#include "transfer/host.hpp"
#include "transfer/pipeline.hpp"
#include "transfer/write_in_order.hpp"

namespace tonnage::transfer {
namespace {

/// With the size of a chunk, this bounds a job's memory.
constexpr std::size_t max_writers = 16;

void write_window(const Stage& stage, std::span<const Tile> tiles, const Context& context) {
  std::vector<Move> moves;
  moves.reserve(tiles.size());
  for (const Tile& tile : tiles) {
    moves.push_back(stage.chunks.move_of(tile, stage.moves));
  }
  const detail::Side start = moves.front().dst;
  const std::size_t bytes = tiles.back().offset + moves.back().dst_bytes();
  context.destinations[start.file - 1]->fill(start.start, bytes, [&](std::byte* window) {
    fill_window(window, start.start, std::move(moves), context);
  });
}

void write_in_runs(const Move& tile, const Context& context) {
  const detail::Scratch buffer = detail::scratch(tile.dst_bytes());
  const auto [in, out] =
      through_buffer(tile, detail::side_of(buffer.get(), tile.dst.dtype, Device::cpu()), Role::dst,
                     detail::Repeats::each_time);
  fill_buffer({in}, context);
  write_runs(out, context);
}

}  // namespace

void fill_buffer(std::vector<Move> moves, const Context& context) {
  std::map<int, std::vector<Move>> by_gpu;
  for (Move& move : moves) {
    move.src.device.is_cuda() ? by_gpu[move.src.device.index()].push_back(std::move(move))
                              : move_to_host(move, context, cpu::Stores::cached);
  }
  Context alone;
  alone.max_threads = 1;  // Other threads run downloads of their own beside these.
  for (auto& [gpu, from_gpu] : by_gpu) {
    download(make_stage(Route::download, std::move(from_gpu)), alone);
  }
}

void fill_window(std::byte* window, std::uint64_t offset, std::vector<Move> moves,
                 const Context& context) {
  for (Move& move : moves) {
    move.dst = detail::side_of(window + (move.dst.start - offset), move.dst.dtype, Device::cpu());
  }
  fill_buffer(std::move(moves), context);
}

void write_runs(const Move& move, const Context& context) {
  for_each_run(move, [&](std::uintptr_t offset, std::uintptr_t src, std::size_t count) {
    context.destinations[move.dst.file - 1]->write(
        offset, {reinterpret_cast<const char*>(detail::pointer_to(src)),
                 count * element_size(move.dst.dtype)});
  });
}

void write(const Stage& stage, const Context& context) {
  if (!context.destinations.front()->takes_any_order()) {
    write_in_order(stage, context);
    return;
  }
  context.share_out(stage.chunks.size(), max_writers, [&](std::size_t chunk) {
    const std::span<const Tile> tiles = stage.chunks[chunk];
    stage.moves[tiles[0].move].is_flat()
        ? write_window(stage, tiles, context)
        : write_in_runs(stage.chunks.move_of(tiles[0], stage.moves), context);
    context.count(stage, chunk);
  });
}

}  // namespace tonnage::transfer
