// The pool as another library's allocator, on two GPUs.
#include <tonnage/interop/tenant.hpp>

#include "contract/gpu.hpp"
#include "simulated/device.hpp"

namespace tonnage::test {
namespace {

namespace tenant = detail::tenant;

class Tenant : public GpuTest {
 protected:
  void SetUp() override { tenant::empty_cache(); }
  void TearDown() override { tenant::empty_cache(); }

  static constexpr std::size_t bytes = 4 * mib;
};

TEST_F(Tenant, ItsGpusReachEachOthersPages) {
  for (const int device : {0, 1}) {
    tenant::free(tenant::allocate(bytes, device, nullptr), bytes, device, nullptr);
  }
  EXPECT_TRUE(simulated::is_open_to_peer(0, 1) && simulated::is_open_to_peer(1, 0));
}

TEST_F(Tenant, CopiesBetweenGpusInTheOrderOfItsStream) {
  const Stream stream(gpu);
  const Storage src(bytes, DType::uint8, gpu, stream);
  const Storage dst(bytes, DType::uint8, Device::cuda(1));
  foreign_fill(src.data(), bytes, 7, stream);
  tenant::copy_between(dst.data(), 1, src.data(), 0, bytes, stream.handle());
  stream.synchronize();
  EXPECT_TRUE(holds_only(dst, 7));
}

TEST_F(Tenant, ABlockWaitsForAStreamOfAnotherGpu) {
  const Stream other = Stream::legacy(Device::cuda(1));
  void* const first = tenant::allocate(bytes, 0, nullptr);
  Gate gate(other);
  tenant::record_stream(first, 1, nullptr);
  tenant::free(first, bytes, 0, nullptr);
  void* const second = tenant::allocate(bytes, 0, nullptr);
  EXPECT_NE(second, first);
  gate.open();
  tenant::free(second, bytes, 0, nullptr);
}

TEST_F(Tenant, AStreamThatWasRecordedForOtherMemoryDoesntStick) {
  const Stream other(gpu);
  void* const address = Storage(bytes, DType::uint8, gpu).data();
  tenant::record_stream(address, 0, other.handle());
  const Gate gate(other);
  for (int round = 0; round < 2; ++round) {
    void* const data = tenant::allocate(bytes, 0, nullptr);
    EXPECT_EQ(data, address);
    tenant::free(data, bytes, 0, nullptr);
  }
}

TEST_F(Tenant, TakesFromTheRegionThatItsThreadHasEntered) {
  const auto region = Region::create(gpu);
  const Stream other(gpu);
  region->enter();
  tenant::choose_stream_for_regions(0, nullptr);
  void* const outside = tenant::allocate(bytes, 0, other.handle());
  void* const block = tenant::allocate(bytes, 0, nullptr);
  void* const segment = tenant::allocate_segment(bytes, 0, nullptr);
  region->leave();
  EXPECT_EQ(region->usage().live_bytes, 2 * bytes);
  region->sleep();
  EXPECT_TRUE(tenant::is_asleep(block));
  EXPECT_TRUE(tenant::is_asleep(segment));
  EXPECT_FALSE(tenant::is_asleep(outside));
  region->wake();
  EXPECT_FALSE(tenant::is_asleep(block));
  tenant::free(outside, bytes, 0, other.handle());
  tenant::free(segment, bytes, 0, nullptr);
  EXPECT_EQ(region->usage().reserved_bytes, bytes);
  tenant::free(block, bytes, 0, nullptr);
  EXPECT_EQ(region->usage().live_bytes, 0);
}

TEST_F(Tenant, TakesAGraphsBlockAgainOnlyIfItIsFree) {
  const auto graphs = default_pool(gpu)->for_graphs();
  void* const data = tenant::allocate(bytes, 0, nullptr, graphs.get());
  EXPECT_THROW(tenant::allocate_at(data, bytes, *graphs), StateError);
  tenant::free(data, bytes, 0, nullptr);
  tenant::allocate_at(data, bytes, *graphs);
  void* const next = tenant::allocate(bytes, 0, nullptr, graphs.get());
  EXPECT_NE(next, data);
  tenant::free(data, bytes, 0, nullptr);
  tenant::free(next, bytes, 0, nullptr);
}

}  // namespace
}  // namespace tonnage::test
