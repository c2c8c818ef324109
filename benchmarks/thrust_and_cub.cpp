// float32 to bfloat16, beside Thrust and CUB.
#include <tonnage/tonnage.hpp>

#include "bench/verify.hpp"
#include "figure.hpp"
#include "rivals/cccl.hpp"

namespace tonnage::cli {
namespace {

void run(const Arguments& arguments) {
  const Storage weights = weights_of(arguments[0]);
  const Storage wide = weights.to(Device::cuda());
  const Storage narrow(weights.size(), DType::bfloat16, Device::cuda());
  const auto floats = [](const Storage& storage) { return static_cast<float*>(storage.data()); };
  narrow.fill(0);
  const Speed upload = measure(
      weights.nbytes(), [&] { thrust_upload(narrow.data(), floats(weights), weights.size()); });
  verify(narrow, weights);
  print_figure("Upload float32 as bfloat16", "Thrust", upload);

  const Stream stream(Device::cuda());
  const auto convert = [&](std::string_view by, const std::function<void()>& work) {
    narrow.fill(0);
    const Speed speed = measure_queued(wide.nbytes() + narrow.nbytes(), stream, work);
    verify(narrow, weights);
    print_figure("Convert float32 to bfloat16 (GPU)", by, speed);
  };
  convert("Tonnage", [&] { copy(narrow, wide, stream); });
  const auto cub = [&] {
    return cub_convert(narrow.data(), floats(wide), wide.size(), stream.handle());
  };
  if (cub()) {
    stream.synchronize();
    convert("CUB", cub);
  }
}

}  // namespace
}  // namespace tonnage::cli

int main(int argc, char** argv) {
  return tonnage::cli::run_benchmark(argc, argv, "MIB", tonnage::cli::run);
}
