#include <array>
#include <tonnage/allocation.hpp>

#include "faults/sweep.hpp"
#include "support/files.hpp"

namespace tonnage::test {
namespace {

/// Leaves holes, hands blocks to another stream, and grows one.
void use_allocator(const std::shared_ptr<Allocator>& allocator) {
  const Stream first(Device::cuda(0));
  const Stream second(Device::cuda(0));
  const Storage kept(3, DType::uint8, allocator, first);
  Storage(2 * mib, DType::uint8, allocator, first).view(0, 1).fill(1, second);
  const Storage later(1, DType::uint8, allocator, second);
  later.fill(1, second);
  kept.resize(3 * mib, first);
}

TEST_F(Faults, APoolGivesBackItsPagesAndAddresses) {
  for (const Device device : {cpu, pinned, gpu}) {
    sweep([&](const Trial& faulty) {
      std::shared_ptr<Pool> pool;
      faulty([&] {
        pool = Pool::create(device, {.limit = 10 * mib, .max_cached_bytes = 0});
        pool->set_out_of_memory_callback([](std::size_t) { return false; });
        use_allocator(pool);
        pool->trim();
        use_allocator(pool);
      });
      if (pool && faulty.source() != Source::lost_gpu) {
        default_pool(gpu)->trim();  // Which waits for queued work.
        EXPECT_EQ(pool->usage().live_bytes, 0);
      }
      faulty([&] { pool = nullptr; });
    });
  }
}

TEST_F(Faults, ARegionKeepsItsContentsThroughAFailedSleepOrWake) {
  sweep([&](const Trial& faulty) {
    const auto region = Region::create(gpu);
    const std::array kept{Storage(9, DType::uint8, region), Storage(2 * mib, DType::uint8, region)};
    kept[0].fill(1);
    kept[1].fill(2);
    faulty([&] { region->sleep(); });
    faulty([&] { region->wake(); });
    region->wake();
    EXPECT_TRUE(holds_only(kept[0], 1) && holds_only(kept[1], 2));
  });
}

TEST_F(Faults, WrappersKeepCount) {
  const TemporaryFolder folder;
  const auto path = folder.path() / "trace.csv";
  sweep([&](const Trial& faulty) {
    std::shared_ptr<StatisticsAllocator> counted;
    faulty([&] {
      counted = StatisticsAllocator::create(default_pool(gpu));
      const auto recorder = RecordingAllocator::create(guard_allocator(counted), path);
      use_allocator(limit_allocator(recorder, 16 * mib));
      recorder->flush();
    });
    default_pool(gpu)->trim();
    if (counted && faulty.source() != Source::lost_gpu) {
      EXPECT_EQ(counted->statistics().live_bytes, 0);
    }
  });
}

TEST_F(Faults, CudasOwnAllocators) {
  sweep([&](const Trial& faulty) {
    faulty([&] {
      use_allocator(cuda_malloc_async_allocator(gpu));
      use_allocator(cuda_malloc_allocator(gpu));
    });
  });
}

TEST_F(Faults, AFailedAssignmentLeavesAnAllocationAsItWas) {
  sweep([&](const Trial& faulty) {
    const Allocation<int> large(4);
    Allocation<int> small(2);
    fill(large.span(), 4);
    fill(small.span(), 2);
    std::array<int, 4> values{};
    const int expected = faulty([&] { small = large; }) ? 4 : 2;
    EXPECT_EQ(small.capacity, expected);
    if (faulty([&] { small.copy_to_host(values.data()); })) {
      EXPECT_EQ(values[1], expected);
    }
    faulty([&] { small.reset(8); });
  });
}

TEST_F(Faults, PinningAndPinnedContainers) {
  std::vector<int> memory(100);
  sweep([&](const Trial& faulty) {
    faulty([&] {
      const Pinning pinning(Span(memory.data(), memory.size()));
      MemoryResource resource(default_pool(pinned));
      const std::pmr::vector<int> values(100, &resource);
    });
  });
}

}  // namespace
}  // namespace tonnage::test
