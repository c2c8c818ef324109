// One stream uploads each batch as float32 while another runs a kernel on the batch before it.
#include <iostream>
#include <tonnage/tonnage.hpp>

namespace tn = tonnage;

__global__ void accumulate(float* sums, const float* batch) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  sums[index] += batch[index];
}

int main() {
  if (tn::cuda_device_count() == 0) {
    std::cout << "This example needs a GPU.\n";
    return 77;
  }
  constexpr std::size_t size = 1 << 22;
  const tn::Device gpu = tn::Device::cuda();
  const tn::Stream uploads(gpu);
  const tn::Stream compute(gpu);
  const tn::TypedStorage<float> sums(size, gpu, compute);
  sums.fill(0, compute);

  for (int step = 1; step <= 8; ++step) {
    const tn::TypedStorage<std::uint8_t> pixels(size, tn::Device::pinned());
    pixels.fill(step);
    const tn::TypedStorage<float> batch(size, gpu, uploads);
    tn::copy(batch, pixels, uploads);  // Returns at once.

    compute.wait(uploads.record());
    accumulate<<<size / 256, 256, 0, static_cast<cudaStream_t>(compute.handle())>>>(sums.data(),
                                                                                    batch.data());
    if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess) {
      std::cerr << cudaGetErrorString(status) << '\n';
      return 1;
    }
    batch.record_stream(compute);
    // Both storages go here. Their memory is reused only when the queued work is done with it.
  }

  const float sum = sums.get(size - 1);
  std::cout << "1 + 2 + ... + 8 = " << sum << '\n';
  return sum == 36 ? 0 : 1;
}
