// Loads, sliced reads and saves of 1 GiB, on the GPU if there is one.
#include <fmt/format.h>

#include <tonnage/tonnage.hpp>

#include "bench/measure.hpp"
#include "core/sizes.hpp"
#include "synthetic.hpp"

namespace tonnage::cli {
namespace {

void print(std::string_view work, Speed speed) {
  fmt::print("  {:40} {:6.2f} GB/s ({:.2f} to {:.2f})\n", work, speed.median, speed.low,
             speed.high);
}

/// One rank of eight takes its share of each large matrix, along one axis.
Speed measure_slices(const CachedCheckpoint& file, const Storage& weights, std::size_t axis,
                     Device device) {
  constexpr std::size_t ranks = 8;
  constexpr std::size_t rank = 3;
  const Checkpoint checkpoint(file.path());
  std::vector<ReadRequest> requests;
  std::vector<Span> expected;
  std::size_t bytes = 0;
  for (const auto& [name, array] : as_layers(weights)) {
    const Shape& shape = array.shape();
    if (shape.size() != 2 || shape[0] % ranks != 0) {
      continue;
    }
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

void run(std::string_view only) {
  const Device device = cuda_device_count() > 0 ? Device::cuda(0) : Device::cpu();
  const Storage weights = random_weights(1024 * detail::mib / sizeof(float));
  fmt::print("Tonnage on {}\n", device.name());
  if (only != "load") {
    print("save to tmpfs", measure_save(weights, device, "/dev/shm"));
    print("save to tmpfs as bfloat16",
          measure_save(weights, device, "/dev/shm", {.dtype = DType::bfloat16}));
  }
  if (only != "save") {
    const CachedCheckpoint file(weights);
    print("load, cached", file.measure_load({.device = device}));
    print("read an eighth of the rows, cached", measure_slices(file, weights, 0, device));
    print("read an eighth of the columns, cached", measure_slices(file, weights, 1, device));
    print("load, cold", file.measure_load({.device = device}, Cache::cold));
    print("load, cold, with direct I/O",
          file.measure_load({.device = device, .direct_io = true}, Cache::cold));
  }
}

}  // namespace
}  // namespace tonnage::cli

/// An argument of "load" or "save" runs that half alone. The loads' file lies in TMPDIR.
int main(int argc, char** argv) try {
  tonnage::cli::run(argc > 1 ? argv[1] : "");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
