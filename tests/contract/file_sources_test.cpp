// Files that are large enough for every byte source: cached, pinned in place, cold and direct.
#include <fstream>
#include <numeric>

#include "contract/gpu.hpp"
#include "support/distributed.hpp"
#include "support/large_file.hpp"

namespace tonnage::test {
namespace {

namespace fs = std::filesystem;

using FileSources = GpuTest;

TEST_F(FileSources, GiveTheSameBytesAtAnyAlignmentOnDiskAndInMemory) {
  for (const auto& [parent, misalignment] : {std::pair{".", 0}, {".", 3}, {"/dev/shm", 1}}) {
    const LargeFile file(parent, misalignment, 2);
    for (const auto& [cached, direct_io] :
         {std::pair{true, false}, {false, false}, {false, true}}) {
      SCOPED_TRACE(testing::Message() << parent << misalignment << cached << direct_io);
      if (!cached) {
        file.evict();
      }
      EXPECT_TRUE(file.equals(load(file.path, {.device = gpu, .direct_io = direct_io})));
    }
    file.evict();
    EXPECT_TRUE(file.equals(load(file.path, {.direct_io = misalignment != 0})));
  }
}

TEST_F(FileSources, TheShardsOfADistributedCheckpointJoinOnTheGpu) {
  const TemporaryFolder folder;
  for (const auto& [name, contents] : distributed_files({quartered("w", 700, 500)})) {
    folder.write(name, contents);
  }
  std::vector<int> positions(700 * 500);
  std::iota(positions.begin(), positions.end(), 0);
  const Checkpoint checkpoint(folder.path());
  EXPECT_TRUE(values_of<int>(checkpoint.load({.device = gpu}).at("w")) == positions);
  const TypedStorage<int> rows{699, 1};
  const Array part = checkpoint.read(
      "w", {.device = gpu, .dtype = DType::int32, .slice = Slice{1, 333, 335}, .rows = rows});
  EXPECT_THAT(values_of<int>(part), testing::ElementsAre(349833, 349834, 833, 834));
}

TEST_F(FileSources, ConvertAndNoticeLossesAlike) {
  for (const std::size_t misalignment : {0, 2}) {
    const LargeFile file(".", misalignment);
    const auto load_on = [&](Device device, std::vector<std::string>& damaged) {
      return load(file.path,
                  {.device = device,
                   .dtype = DType::float16,
                   .on_overflow = [&](const std::string& name) { damaged.push_back(name); }});
    };
    std::vector<std::string> on_host;
    std::vector<std::string> on_gpu;
    const auto expected = load_on(cpu, on_host);
    for (const auto& [name, array] : load_on(gpu, on_gpu)) {
      EXPECT_TRUE(bytes_of(array) == bytes_of(expected.at(name))) << name;
    }
    EXPECT_THAT(on_host, testing::ElementsAre("large"));
    EXPECT_EQ(on_gpu, on_host);
  }
}

TEST_F(FileSources, AFileThatIsCutOrRewrittenDuringALoadIsAnError) {
  for (const bool cuts : {true, false}) {
    for (const bool cached : {true, false}) {
      const LargeFile file;
      if (!cached) {
        file.evict();
      }
      bool is_changed = false;
      const auto change = [&](std::size_t done, std::size_t total) {
        if (done != 0 && done != total && !std::exchange(is_changed, true)) {
          cuts ? fs::resize_file(file.path, mib)
               : static_cast<void>(std::fstream(file.path).seekp(-4, std::ios::end) << "new!");
        }
        return true;
      };
      // The workers may take every chunk, and the caller then hears of none.
      const auto load_until_changed = [&] {
        while (!is_changed) {
          load(file.path, {.device = gpu, .progress = change});
        }
      };
      EXPECT_THROW(load_until_changed(), FormatError);
    }
  }
}

TEST_F(FileSources, ALoadWaitsForNoOtherStream) {
  const LargeFile file;
  const Stream other(gpu);
  const Gate gate(other);
  EXPECT_TRUE(file.equals(load(file.path, {.device = gpu})));
}

TEST_F(FileSources, ALoadLeavesACaptureOnAnotherStreamWhole) {
  const LargeFile file;
  const Stream captured(gpu);
  const Stream other(gpu);
  const Storage filled(100, DType::uint8, gpu);
  std::map<std::string, Array> arrays;
  const Graph graph(captured, [&] {
    filled.fill(7, captured);
    arrays = load(file.path, {.device = gpu, .stream = other});
  });
  graph.launch(captured);
  captured.synchronize();
  EXPECT_TRUE(holds_only(filled, 7));
  EXPECT_TRUE(file.equals(arrays));
}

TEST_F(FileSources, ProgressRisesToTheTotalOnTheCallingThread) {
  const LargeFile file(".", 0, 2);
  std::vector<std::size_t> counts;
  const auto note = [&, caller = std::this_thread::get_id()](std::size_t done, std::size_t) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    counts.push_back(done);
    return true;
  };
  EXPECT_TRUE(file.equals(load(file.path, {.device = gpu, .progress = note})));
  EXPECT_TRUE(std::is_sorted(counts.begin(), counts.end()));
  EXPECT_EQ(counts.front(), 0);
  EXPECT_EQ(std::count(counts.begin(), counts.end(), file.bytes()), 1);
  EXPECT_EQ(counts.back(), file.bytes());
}

TEST_F(FileSources, ALoadNoticesALossInAnyOfItsParts) {
  const LargeFile file(".", 0, 2);
  EXPECT_THAT([&] { load(file.path, {.device = gpu, .dtype = DType::float16}); },
              fails_with<ValueError>("\"large\""));
}

TEST_F(FileSources, ItemsGiveWhatALoadDoesInTheOrderOfTheFile) {
  const LargeFile file;
  const Checkpoint checkpoint(file.path);
  for (const Device device : {cpu, gpu}) {
    std::map<std::string, Array> arrays;
    for (auto& [name, array] : checkpoint.items({.device = device})) {
      EXPECT_EQ(name, checkpoint.tensors().at(arrays.size()).name);
      EXPECT_EQ(array.device(), device);
      arrays.emplace(name, array);
    }
    EXPECT_TRUE(file.equals(arrays));
  }
}

TEST_F(FileSources, ItemsFitAPoolThatHoldsLittleMoreThanOneTensor) {
  const LargeFile file;
  const auto pool = Pool::create(gpu, {.limit = 8 * mib});
  set_default_allocator(gpu, pool);
  std::size_t count = 0;
  EXPECT_NO_THROW(for (const Item& item
                       : Checkpoint(file.path).items({.device = gpu, .only = {{"small*"}}})) {
    count += item.second.size() != 0 ? 1 : 0;
  });
  set_default_allocator(gpu, nullptr);
  EXPECT_EQ(count, LargeFile::small_count);
}

TEST_F(FileSources, ItemsThatAreDroppedOrFailHoldNothing) {
  const LargeFile file;
  const Checkpoint checkpoint(file.path);
  const std::size_t before = default_pool(gpu)->usage().live_bytes;
  EXPECT_TRUE(checkpoint.items({.device = gpu, .only = {{"small*"}}}).next());
  Items items = checkpoint.items({.device = gpu, .dtype = DType::float16});
  EXPECT_THROW(items.next(), ValueError);
  EXPECT_FALSE(items.next());
  EXPECT_EQ(default_pool(gpu)->usage().live_bytes, before);
}

}  // namespace
}  // namespace tonnage::test
