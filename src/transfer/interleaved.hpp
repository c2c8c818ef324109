// Reads moves whose elements take turns in a source, as the columns of one matrix do.
//
// Read one by one, each would fetch the others' bytes again. So their common range is read once, a
// band at a time, and each move takes its part of the band from memory.
#pragma once

#include <vector>

#include "transfer/context.hpp"

namespace tonnage::transfer {

/// Takes out of `moves` each group that is cheaper to read in bands. It touches no source.
std::vector<Stage> take_interleaved(std::vector<Move>& moves);

/// The range of its source that such a group's bands cover.
detail::ByteRange interleaved_range(const Stage& stage);

void read_interleaved(const Stage& stage, const Context& context);

}  // namespace tonnage::transfer
