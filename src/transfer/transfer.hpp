// Runs copies and fills on spans, in the order that the public calls promise.
#pragma once

#include <span>
#include <tonnage/scalar.hpp>
#include <tonnage/span.hpp>
#include <tonnage/stream.hpp>

#include "transfer/enqueue.hpp"
#include "transfer/source.hpp"

namespace tonnage::transfer {

void copy(const Span& dst, const Span& src, const Stream& stream);

void fill(const Span& dst, const Scalar& value, const Stream& stream);

/// Runs pairs on the worker threads, in no stream's order. There is at least one, all are between
/// the same two devices, and at least one of those is the host.
void carry(std::span<const SpanPair> pairs);

/// Waits for the earlier work that a call on memory of `device` must follow.
void follow(Device device, const Stream& stream);

/// Runs pieces whose destinations are all on `device` as one job, in no stream's order. It is
/// complete on return.
void read(std::span<const Piece> pieces, Device device, Meter* meter = nullptr);

}  // namespace tonnage::transfer
