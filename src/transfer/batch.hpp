#pragma once

#include <span>
#include <tonnage/stream.hpp>

#include "transfer/enqueue.hpp"

namespace tonnage::transfer {

/// Checks every pair before it writes any.
void copy_many(std::span<const SpanPair> pairs, const Stream& stream);

}  // namespace tonnage::transfer
