#pragma once

#include <initializer_list>
#include <iterator>
#include <span>
#include <string>
#include <tonnage/error.hpp>
#include <tonnage/export.hpp>
#include <tonnage/scalar.hpp>
#include <tonnage/span.hpp>
#include <tonnage/storage.hpp>
#include <tonnage/stream.hpp>
#include <variant>
#include <vector>

namespace tonnage {

/// Copies between any two devices, converting as needed, in bounded extra memory.
///
/// Overlapping ranges of one dtype act like `memmove`, and two spans' rows may differ in length.
/// Throws ValueError, writing nothing, if the sizes differ, if `dst` is read-only, if ranges of two
/// dtypes overlap, or if `stream` belongs to a GPU that holds neither side.
///
/// With a stream, a copy among pinned and device memory is queued and doesn't block. A copy with
/// pageable memory waits for the stream's earlier work, and is done with that memory on return.
TONNAGE_API void copy(const Storage& dst, const Storage& src, const Stream& stream = {});
TONNAGE_API void copy(const Storage& dst, const Span& src, const Stream& stream = {});
TONNAGE_API void copy(const Span& dst, const Storage& src, const Stream& stream = {});
TONNAGE_API void copy(const Span& dst, const Span& src, const Stream& stream = {});

/// Sets every element to `value`, converted to the span's dtype. It is ordered as `copy` is.
TONNAGE_API void fill(const Span& dst, const Scalar& value, const Stream& stream = {});

/// One side of a copy in a batch.
using Operand = std::variant<Storage, Span>;

struct Copy {
  Operand dst;
  Operand src;
};

/// Does many copies, of any dtypes and devices, as one: small ones share transfers and launches.
/// Throws ValueError, writing nothing, if `copy` would refuse one, or if a destination overlaps
/// either side of another.
TONNAGE_API void copy_many(std::span<const Copy> copies, const Stream& stream = {});

inline void copy_many(std::initializer_list<Copy> copies, const Stream& stream = {}) {
  copy_many(std::span(copies.begin(), copies.size()), stream);
}

/// Takes two containers of storages, arrays or spans.
template <class Dsts, class Srcs>
requires requires(const Dsts& dsts, const Srcs& srcs) {
  Copy{*std::begin(dsts), *std::begin(srcs)};
}
void copy_many(const Dsts& dsts, const Srcs& srcs, const Stream& stream = {}) {
  if (std::size(dsts) != std::size(srcs)) {
    throw ValueError("copy_many has " + std::to_string(std::size(dsts)) + " destinations, but " +
                     std::to_string(std::size(srcs)) + " sources");
  }
  std::vector<Copy> copies;
  copies.reserve(std::size(dsts));
  auto src = std::begin(srcs);
  for (const auto& dst : dsts) {
    copies.push_back({dst, *src++});
  }
  copy_many(copies, stream);
}

}  // namespace tonnage
