#include "support/files.hpp"
#include "support/storages.hpp"

namespace tonnage::test {
namespace {

using testing::HasSubstr;

std::shared_ptr<Allocator> new_pool() { return Pool::create(Device::cpu()); }

TEST(Limit, CountsWhatIsLiveAndWhatGrows) {
  const auto limited = limit_allocator(new_pool(), 1000);
  const Storage storage(600, DType::uint8, limited);
  EXPECT_THAT(
      [&] { storage.clone(); },
      fails_with<OutOfMemoryError>("cpu: can't allocate 600 B: 600 B in use; the limit is 1000 B"));
  EXPECT_EQ(Storage(400, DType::uint8, limited).size(), 400);
  storage.resize(1000);
  EXPECT_THROW(storage.resize(1001), OutOfMemoryError);
  EXPECT_THROW(limit_allocator(nullptr, 1), ValueError);
}

TEST(Statistics, GiveLiveAndReservedBytesWithPeaksAndCounts) {
  const auto counted = StatisticsAllocator::create(new_pool());
  const Storage kept(100, DType::uint8, counted);
  Storage(3'000'000, DType::uint8, counted).resize(3'000'001);
  counted->trim();
  const auto figures = [&] {
    const Statistics now = counted->statistics();
    return std::array{now.live_bytes,          now.peak_live_bytes, now.reserved_bytes,
                      now.peak_reserved_bytes, now.allocations,     now.deallocations};
  };
  EXPECT_THAT(figures(), testing::ElementsAre(100, 3'000'101, 2 << 20, 6 << 20, 2, 1));
  counted->reset_peaks();
  EXPECT_THAT(figures(), testing::ElementsAre(100, 100, 2 << 20, 2 << 20, 2, 1));
}

TEST(Guard, ReportsOverrunsBadFreesAndLeaks) {
  std::vector<std::string> faults;
  auto guard =
      guard_allocator(new_pool(), [&](const std::string& fault) { faults.push_back(fault); });
  for (const std::ptrdiff_t index : {0, 99, -1, 100}) {
    auto* const data = static_cast<char*>(guard->allocate(100, {}));
    data[index] = 0;
    guard->deallocate(data, 100, {});
  }
  void* const data = guard->allocate(100, {});
  guard->deallocate(data, 99, {});
  guard->deallocate(data, 100, {});
  guard->allocate(7, {});
  guard.reset();
  EXPECT_THAT(faults, testing::ElementsAre(HasSubstr("before its start"), HasSubstr("past its end"),
                                           HasSubstr("another size"), HasSubstr("freed twice"),
                                           testing::MatchesRegex(
                                               "cpu: the block of 7 bytes at .* was never freed")));
}

TEST(Guard, AbortsIfNobodyTakesItsReports) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(TypedStorage<char>(1, guard_allocator(new_pool())).data()[1] = 0, "past its end");
}

TEST(Recorder, WritesATrace) {
  const TemporaryFolder folder;
  const auto recorder = RecordingAllocator::create(new_pool(), folder.path() / "trace.csv");
  const Storage kept(10, DType::float32, recorder);
  Storage(5, DType::uint8, recorder).resize(500);
  recorder->flush();
  EXPECT_EQ(read_file(folder.path() / "trace.csv"),
            "op,id,bytes\na,0,40\na,1,5\nf,1,5\na,2,500\nf,2,500\n");
}

TEST(Recorder, ReportsAFileThatItCantWrite) {
  EXPECT_THAT([] { RecordingAllocator::create(new_pool(), "/dev/null/trace"); },
              fails_with<SystemError>("/dev/null/trace"));
  const auto recorder = RecordingAllocator::create(new_pool(), "/dev/full");
  for (int round = 0; round < 2000; ++round) {
    Storage(1, DType::uint8, recorder).fill(0);
  }
  EXPECT_THAT([&] { recorder->flush(); }, fails_with<SystemError>("No space left"));
}

}  // namespace
}  // namespace tonnage::test
