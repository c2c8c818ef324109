// Whether spans share bytes. Rows that only lie in each other's gaps don't.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <tonnage/span.hpp>

#include "core/backend.hpp"

namespace tonnage::detail {

/// The address just past the last element.
std::uintptr_t end_address(const Span& span);

bool overlap(const Span& a, const Span& b);

/// Throws ValueError if a destination overlaps either side of another pair. `what` names a pair
/// in the message.
void refuse_overlaps(std::span<const SpanPair> pairs, std::string_view what);

}  // namespace tonnage::detail
