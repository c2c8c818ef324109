// Finds the packed form of a checkpoint's quantised weights. These are pure functions of its list.
#pragma once

#include "checkpoint/contents.hpp"
#include "encodings/packing.hpp"

namespace tonnage::checkpoint {

/// Null unless all of the tensor is decoded from quantised weights. `dtype` is for the packing.
std::shared_ptr<const detail::Packing> pack(const Contents& contents, std::size_t tensor,
                                            DType dtype);

}  // namespace tonnage::checkpoint
