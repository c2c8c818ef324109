// Whether sides of copies share bytes. The answers are exact: elements that only lie in each
// other's gaps, as the columns of one matrix do, don't overlap.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "core/byte_range.hpp"
#include "core/elements.hpp"
#include "core/tiles.hpp"

namespace tonnage::detail {

/// The addresses from a side's lowest byte to just past its highest. The side isn't indexed.
ByteRange bounds_of(const Move& move, Role role);

/// Adds the parts of a move that lie within a range on one side. That side has no negative stride,
/// and no element across an edge of the range.
void add_parts_within(Move move, Role role, ByteRange range, std::vector<Move>& parts);

bool overlap(const Elements& a, const Elements& b);

/// Whether two indices give elements that share a byte.
bool repeats_elements(const Elements& elements);

/// Throws ValueError if a destination overlaps either side of a move with another number. `what`
/// names a number in the message. The time is close to linear in the count of moves.
void refuse_overlaps(std::span<const Move> moves, std::string_view what);

}  // namespace tonnage::detail
