// Loads a checkpoint as bfloat16, on the GPU if there is one.
#include <iostream>
#include <tonnage/tonnage.hpp>

namespace tn = tonnage;

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: load_weights FILE.safetensors\n";
    return 1;
  }
  const tn::Device device = tn::cuda_device_count() > 0 ? tn::Device::cuda() : tn::Device::cpu();
  for (const auto& [name, array] :
       tn::load(argv[1], {.device = device, .dtype = tn::DType::bfloat16})) {
    std::cout << name << ": " << array.size() << " of " << tn::name(array.dtype()) << " on "
              << array.device().name() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
