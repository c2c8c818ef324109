#include <future>
#include <numeric>
#include <optional>

#include "contract/gpu.hpp"
#include "contract/model.hpp"

namespace tonnage::test {
namespace {

class GpuPool : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (!IsSkipped()) {
      pool = Pool::create(gpu);
    }
  }

  Storage block(std::size_t bytes, const Stream& stream = {}) const {
    return {bytes, DType::uint8, pool, stream};
  }

  std::shared_ptr<Pool> pool;
};

TEST_F(GpuPool, ReusesABlockAtOnceOnItsOwnStreamAlone) {
  void* const foreign = create_foreign_stream();
  const Stream other(gpu);
  for (const Stream& stream :
       {Stream(gpu), Stream::legacy(), Stream::per_thread(), Stream::wrap(foreign)}) {
    pool = Pool::create(gpu);
    const Gate gate(stream);
    const void* const data = block(8 * mib, stream).data();
    EXPECT_EQ(block(8 * mib, stream).data(), data);
    EXPECT_NE(block(8 * mib, other).data(), data);
  }
  Stream::forget(foreign);
  destroy_foreign_stream(foreign);
}

TEST_F(GpuPool, AlignsBlocksAsTexturesNeed) {
  for (const Storage& each : {block(1), block(1), block(257), block(mib + 1), block(mib + 1)}) {
    EXPECT_EQ(detail::address(each.data()) % 512, 0);
  }
}

TEST_F(GpuPool, MovesPagesAmongManyHoles) {
  constexpr std::size_t count = 80;  // More than one search looks at.
  pool->set_limit(count * 6 * mib);
  std::vector<Storage> kept;
  {
    std::vector<Storage> dropped;
    for (std::size_t at = 0; at < count; ++at) {
      kept.push_back(block(mib + mib / 4));
      dropped.push_back(block(mib + mib / 2));  // This hole holds no whole page.
      kept.push_back(block(mib + mib / 4));
      dropped.push_back(block(2 * mib));
    }
  }
  for (std::size_t at = 0; at < count / 2; ++at) {
    kept.push_back(block(4 * mib));
  }
  EXPECT_THROW(block(4 * mib), OutOfMemoryError);
}

TEST_F(GpuPool, ABlockUsedOnAnotherStreamWaitsForThatWork) {
  const Stream home(gpu);
  const Stream other(gpu);
  std::optional<Storage> storage = block(8 * mib, home);
  const void* const data = storage->data();
  Gate gate(other);
  storage->fill(1, other);
  storage.reset();
  const Storage second = block(8 * mib, home);
  EXPECT_NE(second.data(), data);
  gate.open();
  other.synchronize();
  EXPECT_EQ(block(8 * mib, home).data(), data);
}

TEST_F(GpuPool, AllocatingAndFreeingWithoutAStreamDontWait) {
  const Stream stream(gpu);
  const Storage warm(1, DType::uint8, pinned);
  const Gate gate(Stream::legacy());
  block(100 * mib).fill(1, stream);
  Storage(30 * mib, DType::uint8, pinned).fill(1, stream);
  EXPECT_FALSE(stream.idle());
}

TEST_F(GpuPool, AnIdleStreamsMemoryServesOthers) {
  const Stream kept(gpu);
  block(64 * mib, kept);
  for (int round = 0; round < 300; ++round) {
    const Stream stream(gpu);
    block(round % 2 == 0 ? 64 * mib : 100, stream).set(0, 1, stream);
    stream.synchronize();
  }
  EXPECT_EQ(pool->usage().peak_reserved_bytes, 66 * mib);
}

TEST_F(GpuPool, SmallBlocksFreedOnAnotherStreamComeBack) {
  const Stream producer(gpu);
  const Stream consumer(gpu);
  for (int round = 0; round < 2000; ++round) {
    pool->deallocate(pool->allocate(100'000, producer), 100'000, consumer);
  }
  EXPECT_LE(pool->usage().peak_reserved_bytes, 8 * mib);
}

TEST_F(GpuPool, AtItsLimitItWaitsForOtherStreamsWork) {
  pool->set_limit(64 * mib);
  const Stream first(gpu);
  const Stream second(gpu);
  {
    const Storage cached = block(30 * mib, first);
    const Storage remembered = block(30 * mib, second);
    slow_work(first);
    for (const Storage& storage : {cached, remembered}) {
      storage.fill(1, first);
      check_on_gpu(storage.data(), storage.size(), 1, first);
    }
  }
  block(64 * mib, second).fill(2, second);
  second.synchronize();
  EXPECT_EQ(failed_checks(), 0);
}

TEST_F(GpuPool, HoldsNoLockWhileItWaits) {
  pool->set_limit(64 * mib);
  const Stream stuck(gpu);
  const Stream other(gpu);
  const Storage first = block(100, other);
  Gate gate(stuck);
  block(40 * mib, stuck);
  auto waiting = std::async(std::launch::async, [&] { return block(40 * mib, other).size(); });
  std::this_thread::sleep_for(std::chrono::milliseconds(30));
  EXPECT_EQ(block(4 * mib, other).size(), 4 * mib);
  gate.open();
  EXPECT_EQ(waiting.get(), 40 * mib);
}

TEST_F(GpuPool, SmallBlocksDontKeepAHugeOneFromComingBack) {
  pool->set_limit(256 * mib);
  block(240 * mib);
  std::vector<Storage> small;
  {
    std::vector<Storage> spacers;
    for (int index = 0; index < 4; ++index) {
      spacers.push_back(block(50 * mib));
      small.push_back(block(1000));
      small.back().fill(index);
    }
  }
  block(240 * mib).fill(9);
  for (int index = 0; index < 4; ++index) {
    EXPECT_TRUE(holds_only(small[index], index));
  }
  EXPECT_LE(pool->usage().peak_reserved_bytes, 256 * mib);
}

TEST_F(GpuPool, SmallBlocksDontSplitTheSpaceOfLargeOnes) {
  std::vector<Storage> small;
  std::vector<Storage> large;
  for (int index = 0; index < 20; ++index) {
    large.push_back(block(12 * mib));
    small.push_back(block(512));
  }
  large.clear();
  for (int index = 0; index < 10; ++index) {
    large.push_back(block(24 * mib));
  }
  EXPECT_EQ(pool->usage().peak_reserved_bytes, 242 * mib);
}

TEST_F(GpuPool, TrimFindsABlockThatWaitsTwice) {
  const Stream home(gpu);
  const Stream other(gpu);
  {
    const Storage storage = block(0, home);
    storage.reserve(1024 * mib, home);
    storage.resize(4 * mib, home);
    slow_work(other);
    storage.fill(1, other);
  }
  slow_work(home);
  slow_work(home);
  pool->trim();
  EXPECT_EQ(pool->usage().reserved_bytes, 0);
}

TEST_F(GpuPool, ARecordedStreamIsRememberedAmongAnyNumberOfOthers) {
  const Stream home(gpu);
  const Stream recorded(gpu);
  std::optional<Storage> storage = block(8 * mib, home);
  const void* const data = storage->data();
  storage->record_stream(recorded);
  for (int index = 0; index < 70; ++index) {
    const Stream passing(gpu);
    storage->set(0, 1, passing);
    passing.synchronize();
  }
  const Gate gate(recorded);
  storage.reset();
  EXPECT_NE(block(8 * mib, home).data(), data);
}

TEST_F(GpuPool, AStorageShrinksAtTheLimit) {
  pool->set_limit(64 * mib);
  const Storage storage = block(64 * mib);
  storage.fill(1);
  storage.resize(10 * mib);
  EXPECT_EQ(storage.size(), 10 * mib);
  EXPECT_TRUE(holds_only(storage, 1));
}

TEST_F(GpuPool, AsksTheCallbackLastAndThenGivesTheFigures) {
  pool->set_limit(64 * mib);
  std::vector<Storage> cache{block(20 * mib), block(20 * mib)};
  block(20 * mib, Stream(gpu));
  std::vector<std::size_t> asked;
  pool->set_out_of_memory_callback([&](std::size_t bytes) {
    asked.push_back(bytes);
    EXPECT_THROW(block(100 * mib), OutOfMemoryError);
    const bool has_any = !cache.empty();
    cache.resize(has_any ? cache.size() - 1 : 0);
    return has_any;
  });
  const Storage first = block(24 * mib);
  EXPECT_THAT(asked, testing::IsEmpty());
  const Storage second = block(30 * mib);
  EXPECT_THAT(asked, testing::ElementsAre(30 * mib, 30 * mib));
  EXPECT_THAT([&] { block(11 * mib); },
              testing::ThrowsMessage<OutOfMemoryError>(
                  testing::MatchesRegex("cuda:0: can't allocate 11.0 MiB: 54.0 MiB in use, 0 B "
                                        "cached, .* free; the pool's limit is 64.0 MiB")));
  block(10 * mib).fill(1);
}

TEST_F(GpuPool, PassesTheModelUnderATightLimit) {
  pool->set_limit(24 * mib);
  run_model(pool, 200);
}

TEST_F(GpuPool, ALargeStorageGrowsInPlace) {
  const Storage storage = block(64 * mib);
  storage.fill(1);
  const void* const data = storage.data();
  for (std::size_t size = 128 * mib; size <= 512 * mib; size += 64 * mib) {
    storage.resize(size);
    block(1000).fill(2);
  }
  EXPECT_EQ(storage.data(), data);
  EXPECT_TRUE(holds_only(storage.view(0, 64 * mib), 1));
  EXPECT_EQ(pool->usage().peak_reserved_bytes, 514 * mib);
}

TEST_F(GpuPool, AHemmedInStorageMovesOnceAndThenHasRoom) {
  const Storage storage = block(64 * mib);
  std::vector<Storage> neighbours{block(2 * mib)};
  storage.resize(100 * mib);
  const void* const data = storage.data();
  for (std::size_t size = 200 * mib; size <= 500 * mib; size += 100 * mib) {
    neighbours.push_back(block(70 * mib));
    storage.resize(size);
    EXPECT_EQ(storage.data(), data);
  }
}

TEST_F(GpuPool, ReserveTakesAddressesAlone) {
  std::optional<Storage> storage = block(0);
  storage->reserve(100'000 * mib);
  storage->resize(5 * mib);
  EXPECT_EQ(pool->usage().reserved_bytes, 6 * mib);
  storage.reset();
  EXPECT_EQ(pool->usage().reserved_bytes, 0);
}

TEST_F(GpuPool, OutlivesItsHandleWhileWorkIsQueued) {
  const Stream stream(gpu);
  {
    const Storage storage = block(mib, stream);
    storage.fill(1, stream);
    slow_work(stream);
    check_on_gpu(storage.data(), mib, 1, stream);
  }
  pool.reset();
  EXPECT_EQ(failed_checks(), 0);
}

TEST_F(GpuPool, TheGuardFindsAKernelsOverrun) {
  std::vector<std::string> faults;
  const auto guard =
      guard_allocator(pool, [&](const std::string& fault) { faults.push_back(fault); });
  {
    const Stream stream(gpu);
    const Storage storage(1000, DType::uint8, guard, stream);
    slow_work(stream);
    foreign_fill(storage.data(), 1001, 0, stream);
  }
  EXPECT_THAT(faults, testing::ElementsAre(testing::HasSubstr("past its end")));
}

using PinnedPool = GpuTest;

TEST_F(PinnedPool, DoesntRoundToPowersOfTwo) {
  const auto pool = Pool::create(pinned);
  const Storage storage(65 * mib, DType::uint8, pool);
  EXPECT_EQ(pool->usage().reserved_bytes, 66 * mib);
}

TEST_F(PinnedPool, SmallBlocksDontKeepAHugeOneFromComingBack) {
  const auto pool = Pool::create(pinned, {.limit = 120 * mib});
  Storage(100 * mib, DType::uint8, pool).set(0, 1);
  const std::array small{Storage(1000, DType::uint8, pool), Storage(5 * mib, DType::uint8, pool)};
  EXPECT_NO_THROW(Storage(100 * mib, DType::uint8, pool));
}

TEST_F(PinnedPool, ReusesNothingBeforeItsWorkEndsEvenOnTheSameStream) {
  const auto pool = Pool::create(pinned);
  const Stream stream(gpu);
  Gate gate(stream);
  const void* const data = Storage(1000, DType::uint8, pool, stream).data();
  void* const raw = pool->allocate(1000, stream);
  pool->deallocate(raw, 1000, stream);
  const Storage next(1000, DType::uint8, pool, stream);
  EXPECT_THAT(next.data(), testing::AllOf(testing::Ne(data), testing::Ne(raw)));
  gate.open();
  stream.synchronize();
  EXPECT_EQ(pool->usage().live_bytes, 1024);
}

TEST_F(PinnedPool, GivesBackWhatIsBeyondItsCapBeforeItTakesMore) {
  const auto pool = Pool::create(pinned, {.max_cached_bytes = 16 * mib});
  for (std::size_t size = 5 * mib; size < 40 * mib; size += 2 * mib) {
    Storage(size, DType::uint8, pool).set(0, 1);
  }
  EXPECT_LE(pool->usage().peak_reserved_bytes, (16 + 40) * mib);
}

TEST_F(PinnedPool, BacksStandardContainers) {
  MemoryResource resource(default_allocator(pinned));
  const std::pmr::vector<int> values(1000, 7, &resource);
  const Storage storage(Span(values.data(), values.size(), pinned), DType::float32, gpu,
                        Stream(gpu));
  EXPECT_TRUE(holds_only(storage, 7));
  EXPECT_THROW(MemoryResource{default_allocator(gpu)}, ValueError);
}

TEST_F(PinnedPool, ACallersOwnMemoryCanBePinnedForAWhile) {
  std::vector<int> values(mib, 3);
  const Span span(values.data() + 1, mib - 1);
  const Storage storage(span.size(), DType::float32, gpu);
  const Stream stream(gpu);
  for (int round = 0; round < 2; ++round) {
    const Pinning pinning(span);
    EXPECT_THROW(Pinning{span}, DeviceError);
    EXPECT_THROW(Pinning{pinning.span()}, ValueError);
    Gate gate(stream);
    copy(storage, pinning.span(), stream);
    gate.open();
    EXPECT_TRUE(holds_only(storage, 3));
  }
}

}  // namespace
}  // namespace tonnage::test
