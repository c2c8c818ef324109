// What every allocator promises.
#include "contract/gpu.hpp"
#include "contract/model.hpp"
#include "memory/page_sources.hpp"
#include "memory/pool.hpp"

namespace tonnage::test {
namespace {

struct Kind {
  const char* name;
  std::shared_ptr<Allocator> (*make)();
  bool needs_gpu = true;
};

std::shared_ptr<Allocator> gpu_pool() { return Pool::create(Device::cuda(0)); }
std::shared_ptr<Allocator> host_pool() { return Pool::create(Device::cpu()); }
std::shared_ptr<Allocator> pinned_pool() { return Pool::create(Device::pinned()); }
std::shared_ptr<Allocator> segment_pool() {
  return memory::PagePool::create(Device::cuda(0), {}, memory::segments(Device::cuda(0)));
}

std::shared_ptr<Allocator> guarded(std::shared_ptr<Allocator> upstream) {
  return guard_allocator(std::move(upstream),
                         [](const std::string& fault) { ADD_FAILURE() << fault; });
}

std::shared_ptr<Allocator> counted() { return StatisticsAllocator::create(gpu_pool()); }
std::shared_ptr<Allocator> recorded() {
  return RecordingAllocator::create(gpu_pool(), "/dev/null");
}

const std::vector<Kind> gpu_kinds{{"Pool", gpu_pool},
                                  {"SegmentPool", segment_pool},
                                  {"CudaMalloc", [] { return cuda_malloc_allocator(); }},
                                  {"CudaMallocAsync", [] { return cuda_malloc_async_allocator(); }},
                                  {"Managed", [] { return cuda_managed_allocator(); }},
                                  {"Limit", [] { return limit_allocator(gpu_pool(), 256 * mib); }},
                                  {"Statistics", counted},
                                  {"Guard", [] { return guarded(gpu_pool()); }},
                                  {"Recorder", recorded}};

const std::vector<Kind> host_kinds{{"Pool", host_pool, false},
                                   {"Guard", [] { return guarded(host_pool()); }, false},
                                   {"PinnedPool", pinned_pool},
                                   {"PinnedGuard", [] { return guarded(pinned_pool()); }}};

class AnyAllocator : public GpuTest, public testing::WithParamInterface<Kind> {
 protected:
  void SetUp() override {
    if (GetParam().needs_gpu) {
      GpuTest::SetUp();
    }
    if (!IsSkipped()) {
      allocator = GetParam().make();
    }
  }

  std::shared_ptr<Allocator> allocator;
};

TEST_P(AnyAllocator, GivesAlignedBlocksThatKeepTheirData) {
  std::vector<Storage> blocks;
  for (const std::size_t size :
       {1UL, 63UL, 257UL, 5000UL, 2 * mib - 1, 2 * mib, 9 * mib + 1, 1UL}) {
    const Storage& block = blocks.emplace_back(size, DType::uint8, allocator);
    EXPECT_EQ(
        reinterpret_cast<std::uintptr_t>(block.data()) % (block.device().is_cuda() ? 256 : 64), 0);
    block.fill(blocks.size());
  }
  allocator->trim();
  for (std::size_t index = 0; index < blocks.size(); ++index) {
    EXPECT_TRUE(holds_only(blocks[index], index + 1));
  }
  blocks.clear();
  allocator->trim();
  EXPECT_EQ(allocator->reserved_bytes().value_or(0), 0);
}

TEST_P(AnyAllocator, RefusesASizeThatOverflowsWhenRounded) {
  for (const std::size_t bytes : {SIZE_MAX, SIZE_MAX - 255, SIZE_MAX - 2 * mib, SIZE_MAX / 2 + 1}) {
    EXPECT_THAT([&] { allocator->allocate(bytes, {}); }, fails_with<ValueError>("overflows"));
  }
  const Storage storage(1, DType::float64, allocator);
  EXPECT_THROW(storage.reserve(SIZE_MAX / 4), ValueError);
  EXPECT_THROW(storage.resize(SIZE_MAX / 8 + 2), ValueError);
}

TEST_P(AnyAllocator, WorksAfterItHasRunOut) {
  if (std::string_view(GetParam().name) == "Managed") {
    GTEST_SKIP() << "managed memory may exceed the GPU's, and then fails only when it is touched";
  }
  const TypedStorage<std::uint8_t> storage(3, allocator);
  storage.fill(1);
  for (const std::size_t bytes : {std::size_t{1} << 45, SIZE_MAX / 2 - 1024}) {
    EXPECT_THAT([&] { allocator->allocate(bytes, {}); },
                fails_with<OutOfMemoryError>("can't allocate"));
    EXPECT_THROW(storage.resize(bytes), OutOfMemoryError);
  }
  EXPECT_THAT(values_of<int>(storage.clone()), testing::ElementsAre(1, 1, 1));
}

TEST_P(AnyAllocator, NeverMovesAStorageWithinItsReserve) {
  const Storage storage(0, DType::int32, allocator);
  storage.reserve(5 * mib);
  storage.resize(10);
  storage.fill(1);
  const Storage view = storage.view(0, 10);
  for (const std::size_t size : {11UL, mib, 5 * mib}) {
    storage.resize(size);
    EXPECT_EQ(storage.data(), view.data());
    storage.view(10, size - 10).fill(2);
  }
  EXPECT_TRUE(holds_only(view, 1));
  EXPECT_TRUE(holds_only(storage.view(10, 5 * mib - 10), 2));
  EXPECT_THROW(storage.resize(5 * mib + 1), StateError);
  EXPECT_THROW(storage.resize(20), StateError);
  EXPECT_THROW(storage.reserve(50 * mib), StateError);
}

TEST_P(AnyAllocator, KeepsTheDataOfAStorageThatGrowsAndShrinks) {
  const Storage storage(100, DType::uint8, allocator);
  storage.fill(1);
  std::vector<Storage> neighbours;
  for (const std::size_t size : {200UL, mib, 33 * mib, 40 * mib, 70 * mib, 60 * mib, 300UL}) {
    const std::size_t kept = std::min(size, storage.size());
    storage.resize(size);
    EXPECT_TRUE(holds_only(storage.view(0, kept), 1));
    storage.fill(1);
    neighbours.emplace_back(1000, DType::uint8, allocator).fill(2);
  }
  for (const Storage& neighbour : neighbours) {
    EXPECT_TRUE(holds_only(neighbour, 2));
  }
}

using AnyGpuAllocator = AnyAllocator;

TEST_P(AnyGpuAllocator, LetsNoOtherStreamReuseABlockBeforeItsWorkEnds) {
  void* const foreign = create_foreign_stream();
  const Stream other(gpu);
  for (const Stream& stream :
       {Stream(gpu), Stream::legacy(), Stream::per_thread(), Stream::wrap(foreign)}) {
    void* const first = allocator->allocate(6 * mib, stream);
    foreign_fill(first, 6 * mib, 1, stream);
    slow_work(stream);
    check_on_gpu(first, 6 * mib, 1, stream);
    allocator->deallocate(first, 6 * mib, stream);
    void* const second = allocator->allocate(6 * mib, other);
    foreign_fill(second, 6 * mib, 2, other);
    allocator->deallocate(second, 6 * mib, other);
    other.synchronize();
    EXPECT_EQ(failed_checks(), 0);
  }
  Stream::forget(foreign);
  destroy_foreign_stream(foreign);
}

TEST_P(AnyGpuAllocator, PassesTheModel) { run_model(allocator, 100); }

const auto name_of = [](const auto& kind) { return kind.param.name; };
INSTANTIATE_TEST_SUITE_P(Gpu, AnyAllocator, testing::ValuesIn(gpu_kinds), name_of);
INSTANTIATE_TEST_SUITE_P(Host, AnyAllocator, testing::ValuesIn(host_kinds), name_of);
INSTANTIATE_TEST_SUITE_P(Gpu, AnyGpuAllocator, testing::ValuesIn(gpu_kinds), name_of);

}  // namespace
}  // namespace tonnage::test
