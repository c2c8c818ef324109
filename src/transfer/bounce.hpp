// Copies that go piece by piece through a buffer, and so are right where their ranges overlap.
#pragma once

#include <tonnage/span.hpp>
#include <tonnage/stream.hpp>

namespace tonnage::transfer {

/// Queued, through memory on the stream's GPU.
void bounce(const Span& dst, const Span& src, const Stream& stream);

/// On the calling thread, for one dtype in host memory.
void move_on_host(const Span& dst, const Span& src);

}  // namespace tonnage::transfer
