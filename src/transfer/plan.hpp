// Decides how moves run: each one's route, and the tiles of those that threads carry. These are
// pure functions, which touch no memory, file or GPU.
#pragma once

#include <cstddef>
#include <vector>

#include "transfer/batch.hpp"
#include "transfer/chunks.hpp"

namespace tonnage::transfer {

/// In the order in which a plan's stages run, so that no wait follows the plan's own queued work.
enum class Route {
  host,         // Worker threads move tiles within the host's memory, or read them from a file.
  upload,       // They fill staging buffers, which the GPU empties.
  download,     // They empty staging buffers, which the GPU fills.
  write,        // They fill ranges of a file, from anywhere.
  quantise,     // They make a quantised weight's planes, from anywhere, and write those to a file.
  decode,       // They fill staging buffers with a quantised weight's bytes, which the GPU decodes.
  interleaved,  // They read a source in bands, from which several moves take their elements.
  relay,        // From one GPU down to the host, and up to another, tile by tile.
  driver,       // The driver copies a little pageable memory.
  small,        // The same, through a temporary that the calling thread reads or converts.
  peer,         // Queued between two GPUs, run by run.
  queued,  // Queued on one GPU: for its copy engine if the bytes move as they lie, else a kernel.
};

constexpr bool writes_files(Route route) {
  return route == Route::write || route == Route::quantise;
}

/// What the choice of a route depends on, besides the move.
struct Machine {
  std::size_t threads;
  /// Whether the caller gave a stream, and so expects not to wait for pinned and device memory.
  bool has_stream = false;
};

/// Moves that have one route and one pair of devices, and run together.
struct Stage {
  Route route;
  Device dst;
  Device src;
  std::vector<Move> moves{};
  /// For the routes up to `quantise`.
  Chunks chunks{};

  std::size_t bytes_written() const;
  /// The bytes that the chunks from `first` up to `end` read.
  std::size_t source_bytes(std::size_t first, std::size_t end) const;
};

struct Plan {
  std::vector<Stage> stages;
  std::vector<Shift> shifts;
  /// What the moves' `rows` point into.
  std::vector<Indices> indices;
  /// Of all the sources.
  std::size_t bytes = 0;
};

/// Throws ValueError if a destination overlaps either side of another copy.
Plan plan(Batch batch, const Machine& machine);

/// `is_alone` says that no other move could share a staging buffer with it.
Route choose_route(const Move& move, const Machine& machine, bool is_alone);

/// Cuts the tiles of moves that all take that route between the same two devices.
Stage make_stage(Route route, std::vector<Move> moves);

/// The bytes of one side that lie together, in whatever order of the axes.
std::size_t run_bytes(const Move& move, Role role);

/// The dtype in which a staged move crosses the link: the narrower one. Between equals the GPU
/// converts, which spares the host's cores.
constexpr DType link_dtype(DType on_host, DType on_gpu) {
  return element_size(on_gpu) < element_size(on_host) ? on_gpu : on_host;
}

inline DType link_dtype(const Move& move) {
  if (move.src.quantised != nullptr) {  // The host decodes it, and may round only once.
    return move.dst.dtype;
  }
  return move.dst.device.is_cuda() ? link_dtype(move.src.dtype, move.dst.dtype)
                                   : link_dtype(move.dst.dtype, move.src.dtype);
}

/// A host move of up to this size is not worth waking a thread for.
inline constexpr std::size_t lone_host_bytes = std::size_t{512} << 10;

}  // namespace tonnage::transfer
