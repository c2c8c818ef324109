// Moves host data to and from a GPU at the link's speed. Worker threads carry chunks between the
// host's side and pinned slots, converting as they go, while the GPU carries other slots over
// the link.
//
// Both calls ignore callers' streams. When they return or throw, no work of theirs is left.
#pragma once

#include <span>

#include "transfer/enqueue.hpp"
#include "transfer/source.hpp"

namespace tonnage::transfer {

/// Every piece's destination is on `device`.
void upload(std::span<const Piece> pieces, int device, Meter* meter = nullptr);

/// `caller` suits one of many downloads that already run side by side.
enum class Threads { all, caller };

/// Every source is on `device`, and every destination on the host.
void download(std::span<const SpanPair> pairs, int device, Threads threads = Threads::all);

}  // namespace tonnage::transfer
