// A load is cut into parts, so that one is read in a job while the caller allocates the next.
#pragma once

#include <memory>
#include <span>
#include <tonnage/interop/loading.hpp>

#include "checkpoint/read.hpp"
#include "storage/operands.hpp"

namespace tonnage::checkpoint {

/// The bytes that a tensor takes once it is loaded.
std::size_t loaded_bytes(const TensorInfo& tensor, DType dtype);

/// Allocates some of a plan's tensors, and describes the reading that fills them.
std::shared_ptr<ReadBatch> prepare_part(const std::shared_ptr<const Contents>& contents,
                                        const detail::LoadPlan& plan,
                                        std::span<const std::size_t> tensors,
                                        const detail::Allocate& allocate,
                                        detail::Operands& operands);

}  // namespace tonnage::checkpoint
