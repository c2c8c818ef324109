// Batches, and single copies of every size, beside the CUDA runtime's own calls.
#include <cuda_runtime_api.h>
#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>
#include <tonnage/tonnage.hpp>

#include "bench/measure.hpp"
#include "core/sizes.hpp"
#include "core/text.hpp"
#include "stopwatch.hpp"
#include "synthetic.hpp"

namespace tonnage::cli {
namespace {

using detail::kib;
using detail::mib;

void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw DeviceError(cudaGetErrorString(status));
  }
}

void cuda_copy(const Span& dst, const Span& src) {
  check(cudaMemcpy(dst.writable_data(), src.data(), dst.nbytes(), cudaMemcpyDefault));
  check(cudaStreamSynchronize(nullptr));
}

Storage random_bytes(std::size_t bytes, Device device) {
  return random_weights(bytes / sizeof(float)).view(DType::uint8).to(device);
}

void print(std::string_view work, Speed speed, double bytes) {
  fmt::print("  {:24} {:8.3f} ms {:6.1f} GB/s ({:.1f} to {:.1f})\n", work,
             bytes / speed.median / 1e6, speed.median, speed.low, speed.high);
}

void judge(double ratio, std::string_view unit, Target target) {
  fmt::print("  {:.2f} {}; must reach {}, aim {}: {}\n\n", ratio, unit, target.must, target.aim,
             verdict(ratio, target));
}

/// Returns Tonnage's speed, and that of CUDA's best call. Blocks lie in random order, with gaps.
std::pair<double, double> batch(std::size_t count, std::size_t bytes, Device to, Device from) {
  fmt::print("{} scattered blocks of {}, {} to {}\n", count, detail::format_bytes(bytes),
             from.name(), to.name());
  const Storage input = random_bytes(2 * count * bytes, from);
  const Storage output(input.size(), DType::uint8, to);
  std::mt19937_64 random(1);
  const auto scatter = [&](const Storage& storage) {
    std::vector<Storage> blocks;
    for (std::size_t index = 0; index < count; ++index) {
      blocks.push_back(storage.view(2 * index * bytes, bytes));
    }
    std::shuffle(blocks.begin(), blocks.end(), random);
    return blocks;
  };
  const std::vector<Storage> dsts = scatter(output);
  const std::vector<Storage> srcs = scatter(input);
  std::vector<Copy> copies;
  std::vector<void*> dst_pointers;
  std::vector<void*> src_pointers;
  for (std::size_t index = 0; index < count; ++index) {
    copies.push_back({dsts[index].span(), srcs[index].span()});
    dst_pointers.push_back(dsts[index].data());
    src_pointers.push_back(srcs[index].data());
  }

  const Stream stream(Device::cuda());
  auto* const handle = static_cast<cudaStream_t>(stream.handle());
  const auto run = [&](std::string_view name, const std::function<void()>& work) {
    output.fill(0);
    const Speed speed = measure(count * bytes, [&] {
      work();
      stream.synchronize();
    });
    const Storage got = output.to(Device::cpu());
    const Storage given = input.to(Device::cpu());
    const auto on_host = [](const Storage& host, const Storage& whole, const void* block) {
      return static_cast<const std::byte*>(host.data()) +
             (detail::address(block) - detail::address(whole.data()));
    };
    for (std::size_t index = 0; index < count; ++index) {
      if (std::memcmp(on_host(got, output, dst_pointers[index]),
                      on_host(given, input, src_pointers[index]), bytes) != 0) {
        throw Error(fmt::format("{} gave a wrong result", name));
      }
    }
    print(name, speed, static_cast<double>(count * bytes));
    return speed.median;
  };

  double rival = run("cudaMemcpyAsync loop", [&] {
    for (std::size_t index = 0; index < count; ++index) {
      check(cudaMemcpyAsync(dst_pointers[index], src_pointers[index], bytes, cudaMemcpyDefault,
                            handle));
    }
  });
#if CUDART_VERSION >= 13000
  const std::vector<std::size_t> sizes(count, bytes);
  for (const cudaMemcpySrcAccessOrder order :
       {cudaMemcpySrcAccessOrderStream, cudaMemcpySrcAccessOrderAny}) {
    cudaMemcpyAttributes attributes{};
    attributes.srcAccessOrder = order;
    std::size_t first = 0;
    rival = std::max(
        rival,
        run(order == cudaMemcpySrcAccessOrderAny ? "  in any order" : "cudaMemcpyBatchAsync", [&] {
          check(cudaMemcpyBatchAsync(dst_pointers.data(), src_pointers.data(), sizes.data(), count,
                                     &attributes, &first, 1, handle));
        }));
  }
#endif
  run("copy_many, storages", [&] { copy_many(dsts, srcs, stream); });
  return {run("copy_many, spans", [&] { copy_many(copies, stream); }), rival};
}

void batches() {
  const Device gpu = Device::cuda();
  const Storage pinned = random_bytes(1024 * mib, Device::pinned());
  const Storage target(pinned.size(), DType::uint8, gpu);
  const Speed link = measure(pinned.size(), [&] { cuda_copy(target.span(), pinned.span()); });
  verify_samples(target, pinned);
  fmt::print("Link: {:.1f} GB/s\n\n", link.median);

  const auto [ours, rival] = batch(2000, 16 * kib, gpu, Device::cpu());
  judge(ours / rival, "times CUDA's best", {5, 9});
  judge(batch(8192, 32 * kib, gpu, Device::pinned()).first / link.median, "link", {0.7, 0.95});
  judge(batch(8192, 32 * kib, Device::pinned(), gpu).first / link.median, "link", {0.7, 0.95});
}

/// CUDA's median time over ours. The two take turns, so that they meet the same disturbances.
double single(const Storage& dst, const Storage& src) {
  const std::size_t repeats = std::clamp<std::size_t>(4 * mib / src.nbytes(), 1, 20);
  const std::size_t rounds = std::clamp<std::size_t>(512 * mib / src.nbytes(), 3, 15);
  const Span to = dst.span();
  const Span from = src.span();
  const std::array<std::function<void()>, 2> ways{[&] { cuda_copy(to, from); },
                                                  [&] { copy(dst, src); }};
  dst.fill(0);
  ways[1]();
  verify_samples(dst, src);
  std::array<std::vector<double>, 2> seconds;
  for (std::size_t turn = 0; turn < 2 * rounds; ++turn) {
    const Stopwatch stopwatch;
    for (std::size_t repeat = 0; repeat < repeats; ++repeat) {
      ways.at(turn % 2)();
    }
    seconds.at(turn % 2).push_back(stopwatch.seconds());
  }
  for (std::vector<double>& each : seconds) {
    std::sort(each.begin(), each.end());
  }
  return seconds[0][rounds / 2] / seconds[1][rounds / 2];
}

void singles() {
  fmt::print(
      "One copy's speed, over that of cudaMemcpy and a wait\n{:>12} {:>8} {:>8} {:>10} {:>12}\n",
      "", "up", "down", "pinned up", "pinned down");
  const Storage pageable = random_bytes(4096 * mib, Device::cpu());
  const Storage pinned = pageable.to(Device::pinned());
  const Storage gpu = pageable.to(Device::cuda());
  double worst = INFINITY;
  for (std::size_t bytes = 4; bytes <= gpu.size();
       bytes *= bytes >= 16 * kib && bytes < 16 * mib ? 2 : 4) {
    const auto part = [&](const Storage& storage) { return storage.view(0, bytes); };
    const std::array ratios{single(part(gpu), part(pageable)), single(part(pageable), part(gpu)),
                            single(part(gpu), part(pinned)), single(part(pinned), part(gpu))};
    fmt::print("{:>12} {:8.2f} {:8.2f} {:10.2f} {:12.2f}\n", detail::format_bytes(bytes), ratios[0],
               ratios[1], ratios[2], ratios[3]);
    worst = std::min(worst, *std::min_element(ratios.begin(), ratios.end()));
  }
  judge(worst, "at worst", {0.9, 1});
}

}  // namespace
}  // namespace tonnage::cli

int main() try {
  tonnage::cli::batches();
  tonnage::cli::singles();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
