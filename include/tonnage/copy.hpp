#pragma once

#include <tonnage/export.hpp>
#include <tonnage/span.hpp>
#include <tonnage/storage.hpp>
#include <tonnage/stream.hpp>

namespace tonnage {

/// Copies between any two devices, converting as needed, in bounded extra memory.
///
/// Overlapping ranges of one dtype act like `memmove`. Throws ValueError, writing nothing, if the
/// sizes differ, if ranges of two dtypes overlap, or if `stream` belongs to a GPU that holds
/// neither side.
///
/// With a stream, a copy among pinned and device memory is queued and doesn't block. A copy with
/// pageable memory waits for the stream's earlier work, and is done with that memory on return.
TONNAGE_API void copy(const Storage& dst, const Storage& src, const Stream& stream = {});
TONNAGE_API void copy(const Storage& dst, const Span& src, const Stream& stream = {});
TONNAGE_API void copy(const Span& dst, const Storage& src, const Stream& stream = {});
TONNAGE_API void copy(const Span& dst, const Span& src, const Stream& stream = {});

}  // namespace tonnage
