// What only real CUDA can show.
#include <cuda_runtime_api.h>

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

TEST_F(Process, AForkedChildCanFreeABlockThoughAnotherThreadWasUsingThePool) {
  const auto pool = default_pool(gpu);
  for (const Stream& stream : {Stream::legacy(), Stream(gpu)}) {
    void* const block = pool->allocate(mib, stream);
    const std::jthread busy([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        pool->deallocate(pool->allocate(mib, stream), mib, stream);
      }
    });
    for (int child = 0; child < 10; ++child) {
      ASSERT_TRUE(passes_in_a_fork([&] { pool->deallocate(block, mib, stream); }));
    }
    pool->deallocate(block, mib, stream);
  }
}

TEST_F(Process, CallsLeaveNoErrorBehindForTheProgram) {
  static_cast<void>(cudaGetLastError());
  EXPECT_THROW(Storage(std::size_t{1} << 41, DType::uint8, gpu), OutOfMemoryError);
  EXPECT_THROW(Storage(std::size_t{1} << 41, DType::uint8, cuda_malloc_allocator(gpu)),
               OutOfMemoryError);
  const Stream stream(gpu);
  const Gate gate(stream);
  EXPECT_FALSE(stream.idle());
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

}  // namespace
}  // namespace tonnage::test
