// Passes over a checkpoint's weights within a budget of memory, on the GPU if there is one.
#include <iostream>
#include <string>
#include <tonnage/tonnage.hpp>

namespace tn = tonnage;

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: within_budget CHECKPOINT MIB\n";
    return 1;
  }
  const tn::Device device = tn::cuda_device_count() > 0 ? tn::Device::cuda() : tn::Device::cpu();
  const tn::Stream stream = device.is_cuda() ? tn::Stream(device) : tn::Stream();
  // With `dequantize`, quantised weights stay packed until each use.
  const tn::Checkpoint checkpoint(argv[1], {.dequantize = true});
  tn::Residency weights(checkpoint, {.device = device, .budget = std::stoull(argv[2]) << 20});

  for (int pass = 1; pass <= 2; ++pass) {
    for (std::size_t number = 0; number < checkpoint.tensors().size(); ++number) {
      {
        const tn::Array weight = weights.acquire(number, stream);
        // Launch the kernels that read weight.data() here, on stream.handle().
      }
      weights.release(number, stream);  // The array is gone, so its room is free for the next.
    }
    const tn::ResidencyUsage usage = weights.usage();
    std::cout << "after pass " << pass << ": " << (usage.fetched_bytes >> 20) << " MiB fetched, "
              << (usage.peak_bytes >> 20) << " MiB at most on " << device.name() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
