// What only the simulated device can show of a Residency: its calls to the driver, and the link.
#include "contract/gpu.hpp"
#include "simulated/device.hpp"
#include "support/layers.hpp"
#include "support/weights.hpp"

namespace tonnage::test {
namespace {

using SteadyPass = GpuTest;

TEST_F(SteadyPass, NeitherWaitsNorAllocatesAndSendsOnlyTheStoredBytes) {
  const TemporaryFolder folder;
  const Checkpoint plain = write_layers(folder, 1, 3 * mib);
  const Checkpoint quantised(write_gguf_model(folder, 512, 1024).path, {.dequantize = true});
  std::vector<Weight> weights;
  for (int layer = 0; layer < 5; ++layer) {
    weights.insert(weights.end(), {{"100", plain}, {"w", quantised}});
  }
  const simulated::Held before = simulated::held();
  Residency residency(weights, {gpu, 12 * mib});
  const Stream stream(gpu);
  const auto run = [&] {
    for (std::size_t turn = 0; turn < 3 * weights.size(); ++turn) {
      with_weight(residency, turn % weights.size(), stream, [](const Array& /*array*/) {});
    }
  };
  run();
  const std::size_t mapped = simulated::held().device_bytes;
  const std::size_t allocations = simulated::allocations();
  const std::size_t sent = simulated::link_bytes();
  const std::size_t fetched = residency.usage().fetched_bytes;
  {
    const Gate gate(stream);
    run();
  }
  EXPECT_EQ(simulated::allocations(), allocations);
  EXPECT_EQ(simulated::link_bytes() - sent, residency.usage().fetched_bytes - fetched);
  EXPECT_LE(simulated::link_bytes() - sent, 3 * 5 * (3 * mib + 512 * 1024 / 32 * 34));
  EXPECT_LE(mapped - before.device_bytes, 12 * mib);
}

TEST_F(SteadyPass, KeepsNoStreamThatTheProgramHasDropped) {
  const TemporaryFolder folder;
  Residency residency(write_layers(folder, 1, 1), {gpu});
  const std::size_t before = simulated::held().streams;
  for (int request = 0; request < 20; ++request) {
    with_weight(residency, 0, Stream(gpu), [](const Array& /*array*/) {});
  }
  EXPECT_LE(simulated::held().streams, before + 1);
}

}  // namespace
}  // namespace tonnage::test
