// Makes packed weights in the lossless encoding of bfloat16, which encodings/lossless.hpp explains.
//
// An encoded tensor's size depends on its numbers. So a batch of tensors is brought to the device
// and measured there, and then each is encoded straight into memory of exactly its size. Pinning
// that memory is the slowest step, so a second thread stores one batch while the caller fills and
// measures the next.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <tonnage/packed.hpp>
#include <vector>

namespace tonnage::detail {

using FillBatch = std::function<void(std::size_t first, std::span<const Span> dsts)>;

/// Encodes bfloat16 tensors of these shapes on `device`, which is a GPU or the host.
///
/// `fill` writes the numbers of the tensors from `first` on to contiguous memory on `device`, and
/// is complete on return. Only the caller's thread calls it, once for each batch and in order. The
/// results lie in memory from `homes`, which is pinned if `device` is a GPU. A tensor gives nullopt
/// if it wouldn't shrink by a sixteenth, or if `homes` has no memory for it.
///
/// The call takes at most `scratch_bytes` of `device`, or room for the largest tensor, and gives
/// that back to the system. It throws OutOfMemoryError if the device doesn't have that much.
std::vector<std::optional<Packed>> compress(std::span<const Shape> shapes, const FillBatch& fill,
                                            Device device, std::size_t scratch_bytes,
                                            const std::shared_ptr<Allocator>& homes);

}  // namespace tonnage::detail
