// Computes CRCs of memory where it lies. A GPU reads its own memory many times as fast as the link
// carries it, and needs none of its own for this: the results come back in a staging buffer.
#pragma once

#include <span>
#include <tonnage/span.hpp>
#include <vector>

#include "core/backend.hpp"

namespace tonnage::transfer {

/// The tiles of a contiguous span, without their CRCs.
std::vector<detail::CrcTile> cut_into_crc_tiles(const Span& span);

/// Cuts contiguous spans into tiles, in order, and returns each tile with its CRC. It follows the
/// legacy streams, and is complete on return.
std::vector<detail::CrcTile> crcs_of_tiles(std::span<const Span> spans);

}  // namespace tonnage::transfer
