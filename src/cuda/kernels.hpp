// Launches the kernels on the current GPU. Pointers need only their dtype's alignment.
#pragma once

#include <cuda_runtime_api.h>

#include <tonnage/scalar.hpp>
#include <tonnage/span.hpp>

namespace tonnage::cuda {

cudaError_t load_convert_kernels();
cudaError_t load_fill_kernel();

cudaError_t launch_convert(const Span& dst, const Span& src, cudaStream_t stream);
cudaError_t launch_fill(const Span& dst, const Scalar& value, cudaStream_t stream);

/// The most blocks for a kernel. One that reaches over the link needs few to fill it, and leaves
/// the other multiprocessors to the caller's work.
constexpr std::size_t max_blocks(bool over_link) { return over_link ? 64 : 0x7FFFFFFF; }

}  // namespace tonnage::cuda
