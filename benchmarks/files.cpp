// Loads, sliced reads and saves, on the GPU if there is one. The loads' file lies in TMPDIR.
#include <algorithm>
#include <tonnage/tonnage.hpp>

#include "bench/cached_checkpoint.hpp"
#include "bench/verify.hpp"
#include "figure.hpp"
#include "synthetic.hpp"

namespace tonnage::cli {
namespace {

using Layer = std::pair<const std::string, Array>;
constexpr std::size_t ranks = 8;

bool has_shares(const Array& array) {
  return array.shape().size() == 2 && array.shape()[0] % ranks == 0;
}

/// One rank of eight takes its share of each large matrix, along one axis.
Speed measure_slices(const CachedCheckpoint& file, const Storage& weights, std::size_t axis,
                     Device device) {
  constexpr std::size_t rank = 3;
  const Checkpoint checkpoint(file.path());
  std::vector<ReadRequest> requests;
  std::vector<Span> expected;
  std::size_t bytes = 0;
  for (const auto& [name, array] : as_layers(weights)) {
    if (!has_shares(array)) {
      continue;
    }
    const Shape& shape = array.shape();
    const std::size_t share = shape[axis] / ranks;
    requests.push_back({name, Storage(array.size() / ranks, DType::float32, device),
                        Slice{axis, rank * share, (rank + 1) * share}});
    const std::size_t row = axis == 0 ? share * shape[1] : share;
    expected.push_back(array.storage()
                           .span()
                           .subspan(rank * row, row)
                           .pitched(axis == 0 ? 1 : shape[0], ranks * row * sizeof(float)));
    bytes += expected.back().nbytes();
  }
  const Speed speed = measure(bytes, [&] { checkpoint.read(requests); });
  for (std::size_t at = 0; at < requests.size(); ++at) {
    verify(std::get<Storage>(requests[at].dst), Storage(expected[at], DType::float32));
  }
  return speed;
}

Speed measure_save(const Storage& weights, Device device, const std::filesystem::path& folder,
                   const SaveOptions& options = {}) {
  const auto layers = as_layers(weights.to(device));
  const std::filesystem::path path = scratch_name(folder);
  const Speed speed = measure(
      weights.nbytes(), [&] { save(path, layers, options); },
      [&] { std::filesystem::remove(path); });
  const Checkpoint saved(path);
  std::filesystem::remove(path);
  verify(saved.load(), weights);
  return speed;
}

void run(const Arguments& arguments) {
  const Device device = cuda_device_count() > 0 ? Device::cuda(0) : Device::cpu();
  const Storage weights = weights_of(arguments[0]);
  const std::string where = device.is_cuda() ? " (GPU)" : " (host)";
  const auto print = [&](const char* work, Speed speed, const char* by = "Tonnage") {
    print_figure(work + where, by, speed);
  };
  print("Save to tmpfs", measure_save(weights, device, "/dev/shm"));
  print("Save to tmpfs as bfloat16",
        measure_save(weights, device, "/dev/shm", {.dtype = DType::bfloat16}));
  const CachedCheckpoint file(weights);
  if (device.is_cuda()) {
    print_link("Load a cached file" + where, Link(weights));
  }
  print("Load a cached file", file.measure_load({.device = device}));
  if (std::ranges::any_of(as_layers(weights), has_shares, &Layer::second)) {
    print("Read an eighth of each matrix's rows", measure_slices(file, weights, 0, device));
    print("Read an eighth of its columns", measure_slices(file, weights, 1, device));
  }
  print("Load a cold file", file.measure_load({.device = device}, Cache::cold));
  print("Load a cold file", file.measure_load({.device = device, .direct_io = true}, Cache::cold),
        "Tonnage, direct I/O");
}

}  // namespace
}  // namespace tonnage::cli

int main(int argc, char** argv) {
  return tonnage::cli::run_benchmark(argc, argv, "MIB", tonnage::cli::run);
}
