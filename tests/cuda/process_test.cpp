// What only real CUDA can show.
#include <cuda_runtime_api.h>

#include <cstdlib>

#include "contract/gpu.hpp"
#include "support/child.hpp"

namespace tonnage::test {
namespace {

using Process = GpuTest;

TEST_F(Process, AForkedChildDoesHostWorkAndIsRefusedTheGpu) {
  const Bytes bytes = random_bytes(32 * mib);
  const Storage host = storage_of(bytes, DType::uint8, cpu);
  std::optional<Storage> device = host.to(gpu);
  EXPECT_TRUE(passes_in_a_fork([&] {
    EXPECT_TRUE(bytes_of(host.to(DType::int16).to(DType::uint8)) == bytes);
    EXPECT_THAT([&] { host.to(gpu); }, fails_with<DeviceError>("fork"));
    EXPECT_THAT([&] { device->get(0); }, fails_with<DeviceError>("fork"));
    device.reset();
  }));
  copy(*device, host);
  EXPECT_TRUE(bytes_of(*device) == bytes);
}

/// Made before any of the library's state or CUDA's, and so destroyed after it.
std::vector<Storage> global_storages;

TEST_F(Process, ExitsCleanlyWithGlobalStoragesAndQueuedWork) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto leave = [&] {
    const Stream stream(gpu);
    global_storages = {Storage(16 * mib, DType::float32).to(gpu),
                       Storage(16 * mib, DType::float16, pinned)};
    slow_work(stream);
    copy(global_storages[1], global_storages[0], stream);
    std::exit(0);  // NOLINT(*-mt-unsafe)
  };
  EXPECT_EXIT(leave(), testing::ExitedWithCode(0), "");
}

TEST_F(Process, CallsLeaveNoErrorBehindForTheProgram) {
  static_cast<void>(cudaGetLastError());
  EXPECT_THROW(Storage(std::size_t{1} << 41, DType::uint8, gpu), OutOfMemoryError);
  const Stream stream(gpu);
  const Gate gate(stream);
  EXPECT_FALSE(stream.idle());
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

}  // namespace
}  // namespace tonnage::test
