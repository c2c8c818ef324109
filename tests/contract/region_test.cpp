#include <future>
#include <optional>
#include <tonnage/interop/cleanup.hpp>

#include "contract/gpu.hpp"
#include "support/files.hpp"

namespace tonnage::test {
namespace {

class Regions : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    if (!IsSkipped()) {
      region = Region::create(gpu);
    }
  }

  Storage filled(std::size_t bytes, int value) const {
    const Storage storage(bytes, DType::uint8, region);
    storage.fill(value);
    return storage;
  }

  std::shared_ptr<Region> region;
};

TEST_F(Regions, KeepContentsAndAddressesThroughASleep) {
  const Storage small = filled(100, 1);
  const Storage large = filled(70 * mib, 2);
  const Stream stream(gpu);
  for (const int value : {3, 4}) {
    slow_work(stream);
    foreign_fill(small.data(), small.size(), value, stream);
    region->sleep();
    region->sleep();
    EXPECT_EQ(region->usage().reserved_bytes, 0);
    EXPECT_EQ(region->for_graphs()->reserved_bytes(), 0);
    Storage(72 * mib, DType::uint8, gpu).fill(9);
    region->wake();
    region->wake();
    EXPECT_TRUE(holds_only(small, value) && holds_only(large, 2));
  }
  EXPECT_EQ(region->usage().reserved_bytes, 72 * mib);
}

TEST_F(Regions, AGraphReplaysAfterAWake) {
  const Stream stream(gpu);
  const Storage input = filled(3 * mib, 1);
  const Storage output(input.size(), DType::int32, gpu);
  const Graph graph(stream, [&] {
    const Region::Scope scope(region);
    copy(output, input.clone(stream), stream);
  });
  region->sleep(false);
  region->wake();
  input.fill(7);
  graph.launch(stream);
  EXPECT_TRUE(holds_only(output, 7));
}

TEST_F(Regions, CallsRefuseMemoryThatSleeps) {
  const TemporaryFolder folder;
  const auto path = folder.path() / "a.safetensors";
  const Storage storage = filled(4 * mib, 1);
  const Storage host(storage.size(), DType::uint8);
  const Span raw = storage.span();
  save(path, {{"a", Array(host, {host.size()})}});
  const auto graphs = region->for_graphs();
  const Storage small = filled(1, 0);  // Its page has room for more.
  region->sleep();
  for (const auto& call : std::vector<std::function<void()>>{
           [&] { storage.get(0); }, [&] { storage.fill(2); }, [&] { copy(host, raw); },
           [&] { copy(storage.view(1, 9), storage.view(0, 9)); }, [&] { storage.clone(); },
           [&] { storage.resize(9 * mib); }, [&] { filled(1, 0); },
           [&] { graphs->allocate(1, {}); },
           [&] {
             copy_async({{host, storage}}).result();
           },
           [&] {
             Checkpoint(path).read({{"a", storage}});
           },
           [&] {
             save(path, {{"b", Array(storage, {storage.size()})}});
           }}) {
    EXPECT_THAT(call, fails_with<StateError>("asleep"));
  }
  region->wake();
  EXPECT_TRUE(holds_only(storage, 1));
  EXPECT_TRUE(Checkpoint(path).contains("a"));
}

TEST_F(Regions, WhatIsFreedDuringASleepDoesntComeBack) {
  const Storage kept = filled(2 * mib, 1);
  std::optional<Storage> dropped = filled(20 * mib, 2);
  region->sleep();
  dropped.reset();
  region->wake();
  EXPECT_EQ(region->usage().reserved_bytes, 2 * mib);
  EXPECT_TRUE(holds_only(kept, 1));
}

TEST_F(Regions, ASleepWaitsForAJobThatHasNotBegun) {
  const Storage storage = filled(9 * mib, 1);
  const Storage host(storage.size(), DType::uint8);
  const Job job = copy_async({{host, storage}});
  region->sleep(false);
  job.result();
  EXPECT_TRUE(holds_only(host, 1));
}

TEST_F(Regions, BusyThreadsDontKeepItAwake) {
  const Storage storage = filled(4 * mib, 1);
  const auto download = [&] {
    while (detail::attempt([&] { storage.to(cpu); })) {
    }
  };
  const std::array threads{std::jthread(download), std::jthread(download), std::jthread(download)};
  std::this_thread::sleep_for(std::chrono::milliseconds(10));
  region->sleep();
  EXPECT_TRUE(region->is_asleep());
}

TEST_F(Regions, TheLibrarysOwnBuffersLieOutside) {
  const Storage storage(4 * mib, DType::uint8, gpu);
  region->sleep();
  const Region::Scope scope(region);
  EXPECT_NO_THROW(copy(storage.view(1, 3 * mib), storage.view(0, 3 * mib)));
}

TEST_F(Regions, ACloneLiesOutside) {
  const Storage clone = filled(9, 1).clone();
  region->sleep(false);
  EXPECT_TRUE(holds_only(clone, 1));
}

TEST_F(Regions, AScopeTakesOnlyItsThreadsStoragesOnItsGpu) {
  const Region::Scope outer(region);
  const Storage inside(mib, DType::uint8, gpu);
  const Storage on_host(mib, DType::uint8);
  const auto elsewhere = std::async([&] { return Storage(mib, DType::uint8, gpu); }).get();
  {
    const Region::Scope inner(Region::create(gpu));
    const Storage deeper(mib, DType::uint8, gpu);
    EXPECT_EQ(region->usage().live_bytes, mib);
  }
  EXPECT_EQ(default_allocator(gpu), region);
  EXPECT_THROW(Region::create(cpu), ValueError);
}

TEST_F(Regions, ASleepWaitsForACallThatUsesItsMemory) {
  const TemporaryFolder folder;
  const Storage storage = filled(9 * mib, 1);
  std::future<void> sleeping;
  const auto progress = [&](std::size_t done, std::size_t total) {
    if (done != 0 && done != total && !sleeping.valid()) {
      EXPECT_THAT([&] { region->sleep(); }, fails_with<StateError>("callback"));
      sleeping = std::async(std::launch::async, [&] { region->sleep(); });
      EXPECT_EQ(sleeping.wait_for(std::chrono::milliseconds(20)), std::future_status::timeout);
    }
    return true;
  };
  const auto path = folder.path() / "a.safetensors";
  while (!sleeping.valid()) {  // The workers may leave the caller no chunk to report.
    save(path, {{"a", Array(storage, {storage.size()})}}, {.progress = progress});
  }
  sleeping.get();
  EXPECT_TRUE(holds_only(load(path).at("a").storage(), 1));
}

}  // namespace
}  // namespace tonnage::test
