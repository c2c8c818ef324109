// Each thread gathers a number's prime factors in a LocalMemory, and stores it in an Allocation.
#include <iostream>
#include <tonnage/allocation.hpp>
#include <tonnage/local_memory.hpp>
#include <vector>

using Factors = tonnage::LocalMemory<unsigned, 16>;

__global__ void factorise(Factors* results) {
  const unsigned number = blockIdx.x * blockDim.x + threadIdx.x;
  Factors factors(0);
  for (unsigned rest = number, prime = 2; rest > 1; ++prime) {
    for (; rest % prime == 0; rest /= prime) {
      factors.push_back(prime);
    }
  }
  results[number] = factors;
}

int main() {
  if (tonnage::cuda_device_count() == 0) {
    std::cout << "This example needs a GPU.\n";
    return 77;
  }
  const tonnage::Allocation<Factors> on_gpu(4096);
  factorise<<<16, 256>>>(on_gpu.get());
  if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess) {
    std::cerr << cudaGetErrorString(status) << '\n';
    return 1;
  }
  std::vector<Factors> results(on_gpu.size());
  on_gpu.copy_to_host(results.data());  // Runs after the kernel.

  unsigned product = 1;
  for (const unsigned factor : results[4095]) {
    std::cout << factor << '\n';
    product *= factor;
  }
  return product == 4095 ? 0 : 1;
}
