#include <cuda_bf16.h>
#include <thrust/copy.h>
#include <thrust/device_ptr.h>

#include <cub/version.cuh>
#include <stdexcept>
#if CUB_VERSION >= 200800
#include <cub/device/device_transform.cuh>
#endif

#include "cccl.hpp"

namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(cudaGetErrorString(status));
  }
}

struct Narrow {
  __device__ __nv_bfloat16 operator()(float value) const { return __float2bfloat16_rn(value); }
};

}  // namespace

void thrust_upload(void* dst, const float* src, std::size_t size) {
  thrust::copy(src, src + size, thrust::device_pointer_cast(static_cast<__nv_bfloat16*>(dst)));
  check(cudaDeviceSynchronize());
}

bool cub_convert(void* dst, const float* src, std::size_t size, void* stream) {
#if CUB_VERSION >= 200800
  check(cub::DeviceTransform::Transform(src, static_cast<__nv_bfloat16*>(dst),
                                        static_cast<std::int64_t>(size), Narrow{},
                                        static_cast<cudaStream_t>(stream)));
#endif
  return CUB_VERSION >= 200800;
}
