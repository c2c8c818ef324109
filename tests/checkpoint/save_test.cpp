#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "checkpoint/saved_model.hpp"
#include "os/folder_lock.hpp"
#include "support/child.hpp"

namespace tonnage::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::Pair;

using Save = SavedModel;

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
          R"("a\n\"":{"dtype":"I8","shape":[],"data_offsets":[2,3]},)"
          R"("":{"dtype":"BOOL","shape":[0,2],"data_offsets":[3,3]}})",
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

TEST_F(Save, OntoItsOwnFolderKeepsItsName) {
  save(folder.path() / "adapter.safetensors", model(1));
  Checkpoint(folder.path()).save(folder.path(), {.dtype = DType::float16});
  EXPECT_THAT(folder.entries(), ElementsAre("adapter.safetensors"));
  EXPECT_EQ(load(folder.path()).at("a").dtype(), DType::float16);
}

TEST_F(Save, WaitsForItsTurnAndCanBeCancelledMeanwhile) {
  const auto expect_waiting = [&] {
    int calls = 0;
    EXPECT_THAT([&] { save(path, {}, {.progress = [&](auto...) { return ++calls < 5; }}); },
                fails_with<CancelledError>("cancelled"));
  };
  {
    const os::Folder holder(folder.path());
    const os::FolderLock turn(holder, [] {});
    expect_waiting();
  }
  EXPECT_THAT(folder.entries(), ElementsAre());
  // On NFS, this is all that a save on another host would see of the turn.
  const os::Descriptor file(open(folder.write(".tonnage.lock", "").c_str(), O_RDWR | O_CLOEXEC));
  ASSERT_EQ(flock(file.get(), LOCK_EX), 0);
  expect_waiting();
}

TEST_F(Save, AChildDoesNotKeepTheTurnOfAParentThatDied) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const os::Descriptor reading(ends[0]);
  os::Descriptor writing(ends[1]);
  EXPECT_TRUE(passes_in_a_fork([&] {
    writing = os::Descriptor();
    const os::Folder holder(folder.path());
    const os::FolderLock turn(holder, [] {});
    if (char byte = 0; fork() == 0) {  // It lives until the test ends.
      _exit(static_cast<int>(read(reading.get(), &byte, 1)));
    }
    _exit(0);
  }));
  save(path, model(1));
  EXPECT_EQ(value(), 1);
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
  EXPECT_EQ(Checkpoint(folder.path()).save(folder.path()).size(), 4);  // As many shards as before.
  Checkpoint(path).save(folder.path());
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
    save(folder.path(), model(1), {.shard_bytes = shard_bytes});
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
      save(folder.path(), model(first + static_cast<float>(round)),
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

TEST_F(Save, AFileThatIsRewrittenWhileOpenIsAnErrorButANewLinkIsNot) {
  save(path, model(1));
  fs::last_write_time(path, fs::last_write_time(path) - std::chrono::seconds(1));
  const Checkpoint checkpoint(path);
  fs::create_hard_link(path, folder.path() / "link");
  EXPECT_TRUE(holds_only(checkpoint.load().at("a"), 1));

  const std::string same_size = read_file(save(folder.path() / "other", model(2)).back());
  const Progress rewrite = [&](std::size_t done, std::size_t /*total*/) {
    return done != 0 || !folder.write("model.safetensors", same_size).empty();
  };
  const auto refused = fails_with<FormatError>("model.safetensors: the file was rewritten");
  EXPECT_THAT([&] { checkpoint.load({.progress = rewrite}); }, refused);
  EXPECT_THAT([&] { checkpoint.read({{"a", Storage(100, DType::float32)}}); }, refused);
  EXPECT_THAT([&] { checkpoint.save(folder.path() / "copy"); }, refused);
  EXPECT_FALSE(fs::exists(folder.path() / "copy"));
}

}  // namespace
}  // namespace tonnage::test
