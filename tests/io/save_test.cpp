#include <sys/resource.h>
#include <sys/stat.h>

#include <atomic>
#include <cmath>
#include <csignal>
#include <thread>

#include "cpu/new_file.hpp"
#include "support/child.hpp"
#include "support/files.hpp"
#include "support/storages.hpp"

namespace tonnage::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::Pair;
using Arrays = std::map<std::string, Array>;

class Save : public testing::Test {
 protected:
  /// Three float32 tensors, full of `value`.
  static Arrays model(float value, std::size_t size = 100) {
    Arrays arrays;
    for (const char* name : {"a", "b", "c"}) {
      arrays.try_emplace(name, Shape{size}, DType::float32).first->second.storage().fill(value);
    }
    return arrays;
  }

  /// The value that all of the folder's checkpoint holds.
  float value() const {
    const Arrays arrays = load(folder.path());
    EXPECT_EQ(arrays.size(), 3);
    const auto first = cast<float>(arrays.at("a").storage().get(0));
    for (const auto& [name, array] : arrays) {
      EXPECT_TRUE(holds_only(array, first));
    }
    return first;
  }

  TemporaryFolder folder;
  const fs::path path = folder.path() / "model.safetensors";
};

TEST_F(Save, WritesTheFormatWithEveryTensorAligned) {
  save(path,
       {{"a\n\"", Array(TypedStorage<std::int8_t>({65}), {})},
        {"", Array({0, 2}, DType::bool_)},
        {"é", Array(TypedStorage<std::int16_t>({0x4342}), {1, 1})}},
       {.metadata = {{"k", "v"}}});
  EXPECT_EQ(
      read_file(path),
      safetensors_with_header(
          R"({"__metadata__":{"k":"v"},"é":{"dtype":"I16","shape":[1,1],"data_offsets":[0,2]},)"
          R"("":{"dtype":"BOOL","shape":[0,2],"data_offsets":[2,2]},)"
          R"("a\n\"":{"dtype":"I8","shape":[],"data_offsets":[2,3]}})",
          "BCA"));
}

TEST_F(Save, WhatTheFormatCannotHoldIsRefusedAndNothingIsWritten) {
  const Array one(Shape{1}, DType::uint8);
  EXPECT_THAT([&] { save(path, {{"__metadata__", one}}); }, fails_with<ValueError>("reserves"));
  EXPECT_THAT([&] { save(path, {{"\xff", one}}); }, fails_with<ValueError>("UTF-8"));
  EXPECT_THAT(
      [&] {
        save(path, {{"z", Array(Shape{1}, DType::complex128)}});
      },
      fails_with<TypeError>("complex128"));
  EXPECT_THAT(
      [&] {
        save(path, {{"z", Array(Shape(65, 1), DType::uint8)}});
      },
      fails_with<ValueError>("64 axes"));
  EXPECT_THAT([&] { save(path, {}, {.shard_bytes = 0}); }, fails_with<ValueError>("0 bytes"));
  EXPECT_THAT([&] { save(folder.path() / "model.pt", {}); },
              fails_with<ValueError>("another format"));
  EXPECT_THAT([&] { save(folder.path() / "no/model", {}); },
              fails_with<SystemError>("No such file"));
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  EXPECT_THAT([&] { save(path, {}); }, fails_with<ValueError>("pipe"));
  EXPECT_THAT(folder.entries(), ElementsAre("model.safetensors"));
}

TEST_F(Save, NewShardsNeverTakeTheOldOnesNamesAndReplaceThem) {
  save(path, model(1));
  const auto files = save(path, model(2), {.shard_bytes = 800});
  EXPECT_EQ(files.back(), folder.path() / "model.safetensors.index.json");
  EXPECT_THAT(folder.entries(),
              ElementsAre("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors",
                          "model.safetensors.index.json"));
  EXPECT_EQ(value(), 2);
  fs::remove(files.front());  // The index still uses its name.
  fs::remove(files[1]);
  save(folder.path(), model(3), {.shard_bytes = 800});
  EXPECT_THAT(folder.entries(),
              ElementsAre("model.safetensors.index.json", "model.v2-00001-of-00002.safetensors",
                          "model.v2-00002-of-00002.safetensors"));
  EXPECT_EQ(value(), 3);
  EXPECT_EQ(save(files.back(), model(4), {.shard_bytes = 1}).size(), 4);
  EXPECT_EQ(folder.entries().size(), 4);
  save(path, model(5));
  EXPECT_THAT(folder.entries(), ElementsAre("model.safetensors"));
  EXPECT_EQ(value(), 5);
}

TEST_F(Save, JoiningShardsIntoAFileBesideThemLeavesThem) {
  const fs::path index = save(path, model(1), {.shard_bytes = 1}).back();
  Checkpoint(index).save(path, {.dtype = DType::float16});
  EXPECT_EQ(load(index).at("c").dtype(), DType::float32);
  EXPECT_EQ(load(path).at("c").dtype(), DType::float16);
}

TEST_F(Save, OneShardNeverReplacesTheOthers) {
  const auto files = save(path, model(1), {.shard_bytes = 1});
  const Checkpoint shard(files[0]);
  for (const fs::path& target : {path, folder.path(), files[1], files.back()}) {
    EXPECT_THAT([&] { shard.save(target); }, fails_with<ValueError>("is one shard"));
  }
  EXPECT_THAT([&] { shard.save(files[0], {.shard_bytes = 1}); }, fails_with<ValueError>("a shard"));
  shard.save(files[0], {.dtype = DType::float16});
  EXPECT_EQ(value(), 1);
}

TEST_F(Save, OntoItsOwnFolderKeepsItsName) {
  save(folder.path() / "adapter.safetensors", model(1));
  Checkpoint(folder.path()).save(folder.path(), {.dtype = DType::float16});
  EXPECT_THAT(folder.entries(), ElementsAre("adapter.safetensors"));
  EXPECT_EQ(load(folder.path()).at("a").dtype(), DType::float16);
}

TEST_F(Save, CanBeCancelledWhileItWaitsForTheFolder) {
  const cpu::Folder holder(folder.path());
  holder.lock([] {});
  int calls = 0;
  EXPECT_THAT([&] { save(path, {}, {.progress = [&](auto...) { return ++calls < 5; }}); },
              fails_with<CancelledError>("cancelled"));
  EXPECT_THAT(folder.entries(), ElementsAre());
}

TEST_F(Save, OntoItsOwnSourceKeepsTheDataTheMetadataAndThePermissions) {
  save(path, model(7, 1'000'001), {.metadata = {{"kept", "1"}, {"changed", "2"}}});
  constexpr auto mode = fs::perms::owner_read | fs::perms::owner_write | fs::perms::group_read;
  fs::permissions(path, mode);
  const Checkpoint old(path);
  old.save(
      path,
      {.metadata = {{"changed", "3"}}, .dtype = DType::bfloat16, .keep = {"b"}, .shard_bytes = 1});
  fs::permissions(folder.path() / "model.safetensors.index.json", fs::perms::all);
  EXPECT_EQ(Checkpoint(folder.path()).save(folder.path()).size(), 2);  // A shard and its index.
  Checkpoint(path).save(path);
  EXPECT_THAT(folder.entries(), ElementsAre("model.safetensors"));
  EXPECT_EQ(value(), 7);
  EXPECT_EQ(fs::status(path).permissions(), mode);
  EXPECT_THAT(Checkpoint(path).metadata(), ElementsAre(Pair("changed", "3"), Pair("kept", "1")));
  EXPECT_EQ(Checkpoint(path).tensor("a").dtype, DType::bfloat16);
  EXPECT_EQ(Checkpoint(path).tensor("b").dtype, DType::float32);
  EXPECT_TRUE(holds_only(old.load().at("a"), 7));

  const Storage mapped = Storage::map_file(path, DType::uint8);
  const std::string before = read_file(path);
  save(path, {{"file", Array(mapped, {mapped.size()})}});
  EXPECT_TRUE(text_of(bytes_of(load(path).at("file"))) == before);
}

TEST_F(Save, ReplacesALinkAndNotWhatItLeadsTo) {
  fs::create_symlink(folder.write("blob", "shared"), path);
  save(path, model(1));
  EXPECT_EQ(read_file(folder.path() / "blob"), "shared");
  EXPECT_EQ(value(), 1);
}

TEST_F(Save, AFullDiskAKillOrACancelInAForkLeavesTheOldCheckpointAlone) {
  const Arrays larger = model(2, 1'000'000);
  for (const std::optional<std::size_t> shard_bytes : {std::optional<std::size_t>(), {1}}) {
    save(path, model(1), {.shard_bytes = shard_bytes});
    const auto before = folder.entries();
    EXPECT_TRUE(passes_in_a_fork([&] {
      const rlimit limit{1'000'000, 1'000'000};
      ASSERT_TRUE(std::signal(SIGXFSZ, SIG_IGN) != SIG_ERR && setrlimit(RLIMIT_FSIZE, &limit) == 0);
      EXPECT_THAT([&] { save(path, larger, {.shard_bytes = shard_bytes}); },
                  fails_with<SystemError>("File too large"));
    }));
    const Progress kill_at_end = [](std::size_t done, std::size_t total) {
      return done < total || std::raise(SIGKILL) != 0;
    };
    EXPECT_THAT(passes_in_a_fork([&] {
                  save(path, larger, {.shard_bytes = shard_bytes, .progress = kill_at_end});
                }).message(),
                testing::EndsWith(" 9"));
    for (const fs::path& target : {path, folder.path() / "new/"}) {
      EXPECT_THAT(
          [&] { save(target, larger, {.shard_bytes = shard_bytes, .progress = std::less()}); },
          fails_with<CancelledError>("cancelled"));
    }
    EXPECT_EQ(folder.entries(), before);
    EXPECT_EQ(value(), 1);
  }
}

TEST_F(Save, ASourceThatShrinksIsAnErrorAndNothingIsWritten) {
  save(path, model(1, 1'000'000));
  const Checkpoint checkpoint(path);
  fs::resize_file(path, 5'000'000);
  EXPECT_THAT([&] { checkpoint.save(folder.path() / "copy"); },
              fails_with<FormatError>("model.safetensors: the file shrank"));
  EXPECT_THAT(folder.entries(), ElementsAre("model.safetensors"));
}

TEST_F(Save, AReaderSeesOneWholeCheckpointWhileOthersSave) {
  save(path, model(0), {.shard_bytes = 1});
  std::atomic<int> running = 2;
  const auto write = [&](float first) {
    for (int round = 0; round < 10; ++round) {
      save(path, model(first + static_cast<float>(round)),
           {.shard_bytes = round % 3 == 1 ? std::nullopt : std::optional<std::size_t>(1)});
    }
    --running;
  };
  const std::jthread one(write, 100);
  const std::jthread other(write, 200);
  while (running > 0) {
    EXPECT_NO_THROW(value());
  }
  EXPECT_THAT(value(), testing::AnyOf(109, 209));
  EXPECT_EQ(folder.entries().size(), 4);
}

TEST_F(Save, ProgressRunsFromNothingToAllOnTheCallingThread) {
  std::vector<std::size_t> seen;
  const Progress progress = [&, caller = std::this_thread::get_id()](std::size_t done,
                                                                     std::size_t total) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    EXPECT_EQ(total, 24'000'000);
    seen.push_back(done);
    return true;
  };
  const auto expect_whole_run = [&] {
    EXPECT_TRUE(std::is_sorted(seen.begin(), seen.end()) && seen.at(0) == 0 &&
                seen.back() == 24'000'000);
    seen.clear();
  };
  save(path, model(1, 2'000'000), {.progress = progress});
  expect_whole_run();
  load(path, {.dtype = DType::float16, .progress = progress});
  expect_whole_run();
  EXPECT_THAT([&] { load(path, {.progress = std::less()}); },
              fails_with<CancelledError>("cancelled"));
}

TEST_F(Save, NamesTheTensorsThatOverflowAndNoOthers) {
  for (const DType from : {DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
    // The least magnitude that would round to a value past the largest, and whether it does.
    for (const auto& [to, tie, tie_overflows] : {std::tuple{DType::float8_e4m3fn, 464.0, false},
                                                 {DType::float8_e5m2, 61440.0, true},
                                                 {DType::float16, 65520.0, true},
                                                 {DType::bfloat16, 0x1.ffp127, true},
                                                 {DType::float32, 0x1.ffffffp127, true}}) {
      Arrays arrays;
      std::vector<std::string> expected;
      for (const double wanted : {-tie, tie * (1 - 0x1p-7), tie * (1 - 0x1p-23), tie * (1 + 0x1p-7),
                                  1.0, HUGE_VAL, std::nan("")}) {
        const std::string name = std::to_string(arrays.size());
        const Storage storage = arrays.try_emplace(name, Shape{37}, from).first->second;
        storage.fill(0);
        storage.set(arrays.size() * 5, wanted);
        const double held = std::abs(cast<double>(storage.get(arrays.size() * 5)));
        if (std::isinf(held) ? to == DType::float8_e4m3fn
                             : held > tie || (held == tie && tie_overflows)) {
          expected.push_back(name);
        }
      }
      std::vector<std::string> named;
      const OverflowHandler handler = [&](const std::string& name) { named.push_back(name); };
      save(path, arrays, {.dtype = to, .on_overflow = handler});
      EXPECT_EQ(std::exchange(named, {}), expected) << from << " to " << to;
      load(save(path, arrays).back(), {.dtype = to, .on_overflow = handler});
      EXPECT_EQ(named, expected) << from << " to " << to;
    }
  }
}

}  // namespace
}  // namespace tonnage::test
