// Copies and fills into host memory, on the worker threads.
#pragma once

#include <span>
#include <tonnage/scalar.hpp>

#include "transfer/source.hpp"

namespace tonnage::transfer {

void copy_on_host(std::span<const Piece> pieces, Meter* meter = nullptr);

/// `value` has the dtype of `dst`.
void fill_on_host(const Span& dst, const Scalar& value);

}  // namespace tonnage::transfer
