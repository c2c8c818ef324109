#pragma once

#include <tonnage/stream.hpp>
#include <vector>

#include "core/strided.hpp"

namespace tonnage::transfer {

/// As `copy_many`, for any layouts. Where a side is not contiguous or in rows, the two may not
/// overlap or lie on two GPUs.
void copy_strided(std::vector<detail::StridedPair> pairs, const Stream& stream);

}  // namespace tonnage::transfer
