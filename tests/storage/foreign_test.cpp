#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <optional>

#include "support/child.hpp"
#include "support/files.hpp"
#include "support/storages.hpp"

namespace tonnage::test {
namespace {

using testing::ElementsAre;

TEST(Adopt, CallsTheDeleterOnceWhenTheLastViewGoes) {
  std::array values{1, 2, 3};
  std::vector<void*> deleted;
  std::optional view = Storage::adopt(Span(values.data(), 3), [&](void* data) {
                         deleted.push_back(data);
                       }).view(1, 2);
  view->fill(9);
  EXPECT_THAT(deleted, testing::IsEmpty());
  view.reset();
  EXPECT_THAT(deleted, ElementsAre(values.data()));
  EXPECT_THAT(values, ElementsAre(1, 9, 9));
}

TEST(Adopt, AResizeMovesTheDataAndCallsTheDeleter) {
  std::array values{1, 2};
  int deletions = 0;
  const Storage storage = Storage::adopt(Span(values.data(), 2), [&](void*) { ++deletions; });
  storage.resize(100);
  EXPECT_EQ(deletions, 1);
  EXPECT_THAT(values_of<int>(storage.view(0, 2)), ElementsAre(1, 2));
}

TEST(Adopt, GivesTheMemoryBackToItsAllocator) {
  const auto counted = StatisticsAllocator::create(guard_allocator(default_pool(Device::cpu())));
  Storage::adopt(Span(counted->allocate(40, {}), 10, DType::int32), counted).resize(50);
  EXPECT_EQ(counted->statistics().allocations, 2);
  EXPECT_EQ(counted->statistics().live_bytes, 0);
}

TEST(Adopt, ARefusalLeavesTheMemoryToTheCaller) {
  std::array<int, 4> values{};
  const Span all(values.data(), 4);
  const auto never = [](void*) { ADD_FAILURE(); };
  EXPECT_THAT([&] { Storage::adopt(all.subspan(0, 1).pitched(2, 8), never); },
              fails_with<ValueError>("contiguous"));
  EXPECT_THROW(Storage::adopt(all, std::function<void(void*)>()), ValueError);
  EXPECT_THROW(Storage::adopt(all, std::shared_ptr<Allocator>()), ValueError);
}

TEST(Borrow, IsNeverResized) {
  std::array<float, 10> values{1, 2};
  const Storage storage = Storage::borrow(Span(values.data(), 10));
  EXPECT_FALSE(storage.is_resizable());
  EXPECT_THAT([&] { storage.resize(100); }, fails_with<StateError>("borrowed"));
  EXPECT_THROW(storage.reserve(100), StateError);
  EXPECT_EQ(storage.size(), 10);
  EXPECT_EQ(storage.data(), values.data());
  EXPECT_EQ(cast<float>(storage.get(1)), 2);
}

TEST(Borrow, ConstMemoryIsReadOnlyThroughEveryView) {
  const std::array values{1, 2};
  const Storage storage = Storage::borrow(Span(values.data(), 2));
  for (const Storage& each : {storage, storage.view(0, 1), storage.view(DType::uint8)}) {
    EXPECT_TRUE(each.is_read_only());
    EXPECT_THAT([&] { each.set(0, 5); }, fails_with<ValueError>("read-only"));
    EXPECT_THROW(each.fill(5), ValueError);
    EXPECT_THROW(copy(each, each.clone()), ValueError);
  }
  EXPECT_FALSE(storage.clone().is_read_only());
}

class MapFile : public testing::Test {
 protected:
  TemporaryFolder folder;
  std::filesystem::path path = folder.write("data", std::string(5000, 'a') + "bcd");
};

TEST_F(MapFile, APrivateOneIsCopyOnWriteAndTakesAnyOffset) {
  std::filesystem::permissions(path, std::filesystem::perms::owner_read);
  const std::size_t descriptors = open_descriptors();
  const Storage storage = Storage::map_file(path, DType::uint8, {.offset = 4999});
  storage.set(0, 'z');
  EXPECT_THAT(values_of<char>(storage), ElementsAre('z', 'b', 'c', 'd'));
  EXPECT_EQ(read_file(path)[4999], 'a');
  EXPECT_EQ(open_descriptors(), descriptors);
  EXPECT_THAT([&] { storage.resize(1); }, fails_with<StateError>("mapped"));
  EXPECT_THROW(storage.flush(), StateError);
  EXPECT_EQ(Storage::map_file(path, DType::uint8, {.offset = 5003}).size(), 0);
}

TEST_F(MapFile, ASharedOneWritesThroughAndGrowsTheFile) {
  const Storage view =
      Storage::map_file(path, DType::uint8, {.size = 4, .offset = 5001, .shared = true}).view(1, 3);
  view.fill('x');
  view.flush();
  EXPECT_EQ(read_file(path).substr(4999), "abcxxx");
  Storage::map_file(path, DType::uint8, {.size = 1, .shared = true}).set(0, 'y');
  EXPECT_EQ(read_file(path).size(), 5005);
  EXPECT_EQ(read_file(path)[0], 'y');
}

TEST_F(MapFile, ASharedOneCreatesTheFileWithItsDiskSpace) {
  path = folder.path() / "new";
  const Storage storage =
      Storage::map_file(path, DType::float32, {.size = 1 << 18, .shared = true});
  struct stat status {};
  ASSERT_EQ(stat(path.c_str(), &status), 0);
  EXPECT_GE(status.st_blocks * 512, 1 << 20);
  EXPECT_TRUE(holds_only(storage, 0));
}

TEST_F(MapFile, NamesWhatIsWrongWithTheRange) {
  for (const auto& [options, cause] : std::vector<std::pair<MapOptions, std::string>>{
           {{.size = 2000}, "too short"},
           {{}, "not a whole number of float32"},
           {{.offset = 6000}, "beyond the file's 5003"},
           {{.size = 1, .offset = 2}, "not aligned"},
           {{.size = SIZE_MAX, .shared = true}, "overflow"},
           {{.size = 1, .offset = UINT64_MAX - 3, .shared = true}, "beyond the limit"}}) {
    const MapOptions& given = options;
    EXPECT_THAT([&] { Storage::map_file(path, DType::float32, given); },
                fails_with<ValueError>(cause));
  }
  EXPECT_EQ(read_file(path).size(), 5003);
  EXPECT_THAT([&] { Storage::map_file(folder.path() / "gone", DType::uint8); },
              fails_with<SystemError>("gone: No such file"));
}

TEST_F(MapFile, InAForkWithoutDiskSpaceItLeavesTheFilesAsTheyWere) {
  EXPECT_TRUE(passes_in_a_fork([&] {
    const rlimit limit{1 << 16, 1 << 16};
    ASSERT_NE(std::signal(SIGXFSZ, SIG_IGN), SIG_ERR);
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    for (const auto& file : {path, folder.path() / "new"}) {
      EXPECT_THAT([&] { Storage::map_file(file, DType::uint8, {.size = 1 << 20, .shared = true}); },
                  fails_with<SystemError>("can't reserve 1.0 MiB"));
    }
  }));
  EXPECT_EQ(read_file(path).size(), 5003);
  EXPECT_FALSE(std::filesystem::exists(folder.path() / "new"));
}

}  // namespace
}  // namespace tonnage::test
