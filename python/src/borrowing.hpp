// The short way to the commonest arrays: contiguous ones of NumPy and PyTorch in pageable memory.
//
// Such an array has no stream to follow, so a call that is complete on return needs only its
// address, and `elements_of` would cost more than a small copy. Whatever is unusual in any way,
// errors included, is left to `elements_of`.
#pragma once

#include <cstdint>
#include <optional>
#include <tonnage/small_vector.hpp>

#include "elements.hpp"

namespace tonnage::python {

/// Valid while the caller holds the array, and nobody gives the array other memory.
struct Borrowed {
  Span span;
  detail::SmallVector<std::int64_t, 4> shape;
};

/// Serves one call, with the GIL.
class Borrower {
 public:
  /// Also takes a PyTorch storage, as bytes.
  std::optional<Borrowed> borrow(nb::handle array, Access access);
  /// A copy's destination and source, if both can be borrowed and have one shape.
  std::optional<std::pair<Span, Span>> borrow_pair(nb::handle dst, nb::handle src);

 private:
  std::optional<Borrowed> from_torch(nb::handle array, Access access);

  std::optional<bool> torch_may_pin_;
};

}  // namespace tonnage::python
