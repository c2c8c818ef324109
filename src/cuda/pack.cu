#include <algorithm>
#include <array>
#include <bit>

#include "core/sizes.hpp"
#include "cuda/kernels.hpp"

namespace tonnage::cuda {
namespace {

constexpr unsigned pack_threads = 256;

struct PackJob {
  void* packed;
  void* origin;  // The strided element whose indices are all 0.
  std::size_t first;
  std::size_t size;
  bool gathers;
  int axis_count;
  detail::Axis axes[detail::max_axes];
};

/// An element, aligned as its real part is.
template <class Part, int Count>
struct Parts {
  Part parts[Count];
};

template <class Element>
__global__ void __launch_bounds__(pack_threads) pack_kernel(const __grid_constant__ PackJob job) {
  for (std::size_t index = std::size_t{blockIdx.x} * pack_threads + threadIdx.x; index < job.size;
       index += std::size_t{gridDim.x} * pack_threads) {
    std::size_t rest = job.first + index;
    std::ptrdiff_t offset = 0;
    for (int axis = job.axis_count - 1; axis > 0; --axis) {
      offset += static_cast<std::ptrdiff_t>(rest % job.axes[axis].size) * job.axes[axis].stride;
      rest /= job.axes[axis].size;
    }
    offset += static_cast<std::ptrdiff_t>(rest) * job.axes[0].stride;
    Element* const packed = static_cast<Element*>(job.packed) + index;
    Element* const strided = static_cast<Element*>(job.origin) + offset;
    if (job.gathers) {
      *packed = *strided;
    } else {
      *strided = *packed;
    }
  }
}

/// By the logarithm of the element's size. complex64 is aligned to 4 bytes only.
const std::array pack_kernels{pack_kernel<std::uint8_t>, pack_kernel<std::uint16_t>,
                              pack_kernel<std::uint32_t>, pack_kernel<Parts<std::uint32_t, 2>>,
                              pack_kernel<Parts<std::uint64_t, 2>>};

}  // namespace

cudaError_t load_pack_kernels() { return load_each(pack_kernels); }

cudaError_t launch_pack(const detail::Packing& packing, cudaStream_t stream) {
  const detail::Strided& strided = packing.strided;
  PackJob job{const_cast<void*>(packing.packed.data()),
              const_cast<void*>(strided.extent.subspan(strided.offset, 1).data()),
              packing.first,
              packing.packed.size(),
              packing.way == detail::Packing::Way::gather,
              static_cast<int>(strided.axes.size()),
              {}};
  std::copy(strided.axes.begin(), strided.axes.end(), job.axes);
  const std::size_t blocks = std::min(detail::divide_up(job.size, pack_threads),
                                      max_blocks(packing.packed, strided.extent));
  void* arguments[] = {&job};
  return cudaLaunchKernel(pack_kernels.at(std::countr_zero(element_size(packing.packed.dtype()))),
                          static_cast<unsigned>(blocks), pack_threads, arguments, 0, stream);
}

}  // namespace tonnage::cuda
