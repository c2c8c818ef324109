#pragma once

#include "core/move.hpp"
#include "cpu/convert.hpp"
#include "io/source.hpp"

namespace tonnage::transfer {

/// Runs a move from a file into host memory, on the calling thread. The bytes go straight to the
/// destination where they can, and otherwise through a buffer that stays in the core's cache.
void read_from_file(const io::Source& source, const detail::Move& move, cpu::Stores stores);

}  // namespace tonnage::transfer
