// Writes to sinks that take their bytes only from first to last.
//
// The file is cut into windows, whatever the moves' shapes, and each window gets the parts of the
// moves that fall in it. The workers fill a few windows while the calling thread, which alone
// touches the sinks, writes the few before them. So the memory is bounded.
#pragma once

#include "transfer/context.hpp"

namespace tonnage::transfer {

/// The stage's moves cover one range of each file, which begins where the sink now ends.
void write_in_order(const Stage& stage, const Context& context);

}  // namespace tonnage::transfer
