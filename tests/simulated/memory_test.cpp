// What only the simulated device can show of memory: a full GPU, and exact leaks.
#include <optional>
#include <random>
#include <tonnage/interop/archives.hpp>

#include "contract/gpu.hpp"
#include "contract/model.hpp"
#include "simulated/device.hpp"
#include "support/files.hpp"

namespace tonnage::test {
namespace {

using simulated::held;
using ExactMemory = GpuTest;

TEST_F(ExactMemory, ALoadOntoAFullDeviceLeaksNothing) {
  const Bytes bytes(24 * mib);
  const TemporaryFolder folder;
  const auto path = folder.write("model", safetensors_of({{"a", "U8", {bytes.size()}, bytes},
                                                          {"b", "U8", {bytes.size()}, bytes}}));
  Storage(1, DType::uint8, gpu)
      .fill(0);  // The pool keeps its addresses for small and large blocks.
  Storage(2 * mib, DType::uint8, gpu).fill(0);
  const simulated::Held before = held();
  const std::size_t capacity = simulated::set_capacity(before.device_bytes + 40 * mib);
  EXPECT_THAT([&] { load(path, {.device = gpu}); },
              fails_with<OutOfMemoryError>("cuda:0: can't allocate 24.0 MiB"));
  simulated::set_capacity(capacity);
  EXPECT_EQ(held(), before);
}

TEST_F(ExactMemory, CudaMallocGetsTheMemoryThatThePoolHasCached) {
  const std::size_t capacity = simulated::set_capacity(held().device_bytes + 40 * mib);
  Storage(30 * mib, DType::uint8, gpu).fill(0);
  EXPECT_NO_THROW(Allocation<char>(30 * mib));
  simulated::set_capacity(capacity);
}

TEST_F(ExactMemory, AFullDeviceMakesThePoolMoveItsFreePages) {
  const std::size_t capacity = simulated::set_capacity(held().device_bytes + 100 * mib);
  {
    const auto pool = Pool::create(gpu);
    std::optional<Storage> first(std::in_place, 48 * mib, DType::uint8, pool);
    const Storage wedge(3 * mib, DType::uint8, pool);
    first->fill(1, Stream(gpu));
    first.reset();
    const Storage larger(90 * mib, DType::uint8, pool);
    larger.fill(2);
    EXPECT_THAT(
        [&] { Storage(20 * mib, DType::uint8, pool); },
        fails_with<OutOfMemoryError>(
            "cuda:0: can't allocate 20.0 MiB: 93.0 MiB in use, 1.0 MiB cached, 6.0 MiB free"));
  }
  simulated::set_capacity(capacity);
}

TEST_F(ExactMemory, APoolGetsTheMemoryThatAnotherHasCached) {
  const std::size_t capacity = simulated::set_capacity(held().device_bytes + 40 * mib);
  const auto region = Region::create(gpu);
  for (int round = 0; round < 2; ++round) {
    EXPECT_NO_THROW(Storage(30 * mib, DType::uint8, gpu));
    EXPECT_NO_THROW(Storage(30 * mib, DType::uint8, region));
  }
  simulated::set_capacity(capacity);
}

TEST_F(ExactMemory, AWakeThatLacksMemoryChangesNothing) {
  const std::size_t before = held().device_bytes;
  const std::size_t capacity = simulated::set_capacity(before + 100 * mib);
  const auto region = Region::create(gpu);
  const std::array kept{Storage(40 * mib, DType::uint8, region),
                        Storage(40 * mib, DType::uint8, region)};
  kept[0].fill(1);
  kept[1].fill(2);
  region->sleep();
  EXPECT_EQ(held().device_bytes, before);
  {
    const Storage other(50 * mib, DType::uint8, gpu);
    EXPECT_THAT([&] { region->wake(); },
                fails_with<OutOfMemoryError>("can't wake a region of 80.0 MiB: 50.0 MiB free"));
    EXPECT_TRUE(region->is_asleep());
    EXPECT_EQ(held().device_bytes, before + 50 * mib);
  }
  region->wake();
  EXPECT_TRUE(holds_only(kept[0], 1) && holds_only(kept[1], 2));
  simulated::set_capacity(capacity);
}

TEST_F(ExactMemory, ASnapshotGoesBackAndGivesWayToAFullDevice) {
  const TemporaryFolder folder;
  const Storage source(8 * mib, DType::uint8, gpu);
  const std::array<detail::Archive, 1> archives{{{{"a/b", flat_view(source)}}}};
  const auto free = [&] { return detail::free_bytes(gpu); };
  for (const std::size_t spare : {16 * mib, 4 * mib}) {
    const std::size_t capacity = simulated::set_capacity(held().device_bytes + spare);
    std::size_t meanwhile = 0;
    detail::save_archives_async(
        folder.path() / "a.pt", archives,
        {.gpu_budgets = {{0, 16 * mib}}, .on_copied = [&] { meanwhile = free(); }})
        .result();
    EXPECT_EQ(meanwhile, spare > 8 * mib ? spare - 8 * mib : spare);
    EXPECT_EQ(free(), spare);
    simulated::set_capacity(capacity);
  }
}

TEST_F(ExactMemory, TheModelHoldsWhileCallsFail) {
  const simulated::Held before = held();
  simulated::fail_calls([](simulated::Call call) {
    static std::minstd_rand random(3);
    return call == simulated::Call::ordinary && random() % 24 == 0;
  });
  run_model(Pool::create(gpu, {.limit = 48 * mib}), 7);
  simulated::fail_calls(nullptr);
  EXPECT_EQ(held(), before);
}

TEST_F(ExactMemory, AStreamMayBeDestroyedWhileAnotherThreadFreesItsBlocks) {
  const std::size_t before = held().device_bytes;
  for (const auto& allocator : {default_allocator(gpu), cuda_malloc_async_allocator(gpu)}) {
    for (int round = 0; round < 300; ++round) {
      void* const handle = create_foreign_stream();
      std::vector<Storage> blocks(32);
      for (Storage& block : blocks) {
        block = Storage(256, DType::uint8, allocator, Stream::wrap(handle));
      }
      std::atomic<bool> freeing = false;
      const std::jthread other([&] {
        freeing = true;
        blocks.clear();
      });
      while (!freeing) {
        std::this_thread::yield();
      }
      Stream::forget(handle);
      destroy_foreign_stream(handle);
    }
  }
  EXPECT_EQ(failed_checks(), 0);
  EXPECT_EQ(held().device_bytes, before);
}

TEST_F(ExactMemory, AStreamThatFreedSmallAndLargeBlocksInTwoPoolsIsDestroyed) {
  const std::shared_ptr<Allocator> other = Pool::create(gpu);
  const std::size_t before = held().streams;
  for (int round = 0; round < 100; ++round) {
    const Stream stream(gpu);
    for (const auto& pool : {default_allocator(gpu), other}) {
      const Storage small(1, DType::uint8, pool, stream);
      const Storage large(2 * mib, DType::uint8, pool, stream);
    }
  }
  other->trim();
  EXPECT_EQ(held().streams, before);
}

TEST_F(ExactMemory, StagingStaysWithinItsBound) {
  const simulated::Held before = held();
  Storage(300 * mib, DType::uint8).to(gpu, DType::int16).to(cpu, DType::uint8);
  EXPECT_LE(held().pinned_bytes - before.pinned_bytes, 64 * mib);
  EXPECT_EQ(held().device_bytes, before.device_bytes);
}

}  // namespace
}  // namespace tonnage::test
