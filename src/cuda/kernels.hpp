// Launches the kernels on the current GPU. Pointers need only their dtype's alignment.
#pragma once

#include <cuda_runtime_api.h>

#include <tonnage/interop/sizes.hpp>

#include "core/backend.hpp"

namespace tonnage::cuda {

template <class Kernel>
const void* entry_of(Kernel* kernel) {
  return reinterpret_cast<const void*>(kernel);
}

/// Asking about a kernel loads it.
template <class Kernels>
cudaError_t load_each(const Kernels& kernels) {
  for (const auto kernel : kernels) {
    cudaFuncAttributes attributes{};
    if (const cudaError_t status = cudaFuncGetAttributes(&attributes, entry_of(kernel))) {
      return status;
    }
  }
  return cudaSuccess;
}

cudaError_t load_convert_kernels();
cudaError_t load_crc_kernel();
cudaError_t load_decode_kernels();
cudaError_t load_fill_kernels();
cudaError_t load_lossless_kernels();
cudaError_t load_permute_kernels();
cudaError_t load_upload_kernel();

// For flat moves, and a contiguous span.
cudaError_t launch_convert(const detail::Move& move, cudaStream_t stream);
cudaError_t launch_list(std::span<const detail::Move> moves, cudaStream_t stream);
cudaError_t launch_fill(const Span& dst, const Scalar& value, cudaStream_t stream);

/// Whether `launch_plain_upload` can take these moves.
bool is_plain_upload(std::span<const detail::Move> moves);
cudaError_t launch_plain_upload(std::span<const detail::Move> moves, cudaStream_t stream);

cudaError_t launch_crc(std::span<detail::CrcTile> tiles, cudaStream_t stream);
cudaError_t launch_decode(const detail::Decoding& decoding, cudaStream_t stream);
cudaError_t launch_look_up(const detail::Decoding& weight, const detail::Lookup& rows,
                           cudaStream_t stream);
cudaError_t launch_measure_lossless(detail::lossless::Source source, std::uint64_t* escape_words,
                                    cudaStream_t stream);
cudaError_t launch_encode_lossless(detail::lossless::Source source, std::uint8_t* dst,
                                   cudaStream_t stream);
cudaError_t launch_decode_lossless(detail::lossless::Expansion expansion, cudaStream_t stream);
cudaError_t launch_permute(const detail::Move& move, cudaStream_t stream);
cudaError_t launch_pitched_fill(const Span& dst, const Scalar& value, cudaStream_t stream);

/// The most blocks for a kernel that moves `bytes` of memory on `device`. One that reaches over the
/// link needs few to fill it, and leaves the other multiprocessors to the caller's work. Staged
/// chunks run several at a time.
inline std::size_t max_blocks(Device device, std::size_t bytes) {
  if (device.is_cuda()) {
    return 0x7FFFFFFF;
  }
  return bytes <= detail::page_bytes ? 32 : 64;
}

/// Fewer still for an upload of one chunk. With more reads in flight, the link carries up to 7%
/// less.
inline std::size_t max_upload_blocks(std::size_t bytes, std::size_t for_a_chunk) {
  return bytes <= detail::page_bytes ? for_a_chunk : max_blocks(Device::pinned(), bytes);
}

inline std::size_t max_blocks(const detail::Move& move) {
  return move.dst.device.is_cuda() ? max_blocks(move.src.device, move.src_bytes())
                                   : max_blocks(move.dst.device, move.dst_bytes());
}

}  // namespace tonnage::cuda
