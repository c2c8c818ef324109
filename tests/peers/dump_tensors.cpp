// Loads a checkpoint through the shared library, reads each tensor back, and writes the bytes to
// standard output in the order of their names.
#include <iostream>
#include <tonnage/tonnage.hpp>

int main(int argc, char** argv) {
  if (argc != 3 && argc != 4) {
    std::cerr << "usage: dump_tensors FILE DEVICE [DTYPE]\n";
    return 1;
  }
  try {
    const tonnage::LoadOptions options{
        .device = tonnage::Device::parse(argv[2]),
        .dtype = argc == 4 ? std::optional(tonnage::parse_dtype(argv[3])) : std::nullopt};
    for (const auto& [name, array] : tonnage::load(argv[1], options)) {
      const tonnage::Array host = array.to(tonnage::Device::cpu());
      std::cout.write(static_cast<const char*>(host.data()),
                      static_cast<std::streamsize>(host.nbytes()));
    }
    return std::cout.flush() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
