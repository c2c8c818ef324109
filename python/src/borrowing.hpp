// The short way to the commonest arrays: contiguous ones of NumPy and PyTorch in pageable memory.
//
// Such an array has no stream to follow, so a call that is complete on return needs only its
// address, and `elements_of` would cost more than a small copy. Whatever is unusual in any way,
// errors included, is left to `elements_of`. That has a short way of its own, `hold_tensor`.
#pragma once

#include <cstdint>
#include <optional>
#include <tonnage/small_vector.hpp>

#include "elements.hpp"
#include "protocols.hpp"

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
  /// Has the processor fetch the description of an array that will soon be borrowed. In a long
  /// list, the waits for those take more time than tiny copies do.
  static void expect(nb::handle array);

 private:
  std::optional<bool> torch_may_pin_;
};

/// A tensor of PyTorch's with any strides, on the host or a GPU.
struct PlainTensor {
  /// Its shape and strides are the object's own.
  dlpack::Tensor tensor;
  /// Keeps the memory, even if the tensor is given other memory.
  nb::object storage;
  /// The handle of the stream on which it is ready, or None.
  nb::object stream;
};

/// Runs no Python code for the tensor, and so gives nothing for an unusual one.
std::optional<PlainTensor> hold_tensor(nb::handle object, Access access);

}  // namespace tonnage::python
