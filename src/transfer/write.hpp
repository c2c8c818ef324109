// Streams elements from any device, or from files, into new files.
#pragma once

#include "transfer/context.hpp"

namespace tonnage::transfer {

/// Each thread fills a chunk of a file in memory, and writes it. It follows no stream.
void write(const Stage& stage, const Context& context);

/// Runs moves whose destinations lie in a range of a file, which begins at `offset`, into `window`
/// instead.
void fill_window(std::byte* window, std::uint64_t offset, std::vector<Move> moves,
                 const Context& context);

/// Runs a move from host memory to a file, which doesn't convert, with one call for each run.
void write_runs(const Move& move, const Context& context);

/// Runs moves into host memory on the calling thread, from wherever they come.
void fill_buffer(std::vector<Move> moves, const Context& context);

}  // namespace tonnage::transfer
