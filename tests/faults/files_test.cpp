#include "support/files.hpp"

#include <optional>

#include "faults/sweep.hpp"

namespace tonnage::test {
namespace {

namespace fs = std::filesystem;
using Arrays = std::map<std::string, Array>;

/// Two tensors of four elements, all `value`.
Arrays arrays_of(int value, Device device) {
  Arrays arrays{{"a", Array({2, 2}, DType::float32, device)},
                {"b", Array({4}, DType::int32, device)}};
  for (const auto& [name, array] : arrays) {
    array.storage().fill(value);
  }
  return arrays;
}

bool hold(const Arrays& arrays, int value) {
  return arrays.size() == 2 && holds_only(arrays.at("a"), value) &&
         holds_only(arrays.at("b"), value);
}

/// In memory where there is such a file system, because the sweeps flush thousands of times.
fs::path quick_folder() { return fs::is_directory("/dev/shm") ? "/dev/shm" : "."; }

TEST_F(Faults, LoadingAFileOrAFolderOfShards) {
  const TemporaryFolder folder;
  const fs::path file = save(folder.path() / "one.safetensors", arrays_of(1, cpu)).back();
  const fs::path shards = folder.path() / "shards";
  fs::create_directory(shards);
  save(shards / "two.safetensors", arrays_of(1, cpu), {.shard_bytes = 16});
  for (const auto& [path, device] : {std::pair{file, gpu}, std::pair{shards, cpu}}) {
    const LoadOptions options{.device = device, .dtype = DType::float16, .keep = {"b*"}};
    sweep([&, &path = path](const Trial& faulty) {
      if (Arrays arrays; faulty([&] { arrays = load(path, options); })) {
        EXPECT_TRUE(hold(arrays, 1));
      }
    });
  }
}

TEST_F(Faults, AFileIsNeverPassedOverForAStaleIndex) {
  const TemporaryFolder folder;
  const fs::path path = folder.path() / "model.safetensors";
  save(path, arrays_of(1, cpu), {.shard_bytes = 16});
  fs::rename(save(folder.path() / "new.safetensors", arrays_of(2, cpu)).back(), path);
  sweep([&](const Trial& faulty) {
    if (Arrays arrays; faulty.source() == Source::system && faulty([&] { arrays = load(path); })) {
      EXPECT_TRUE(hold(arrays, 2));
    }
  });
}

TEST_F(Faults, ReadingASliceOfAFortranOrderFile) {
  const TemporaryFolder folder;
  const fs::path path = folder.write(
      "a.npy", npy_with_header("{'descr': '|u1', 'fortran_order': True, 'shape': (2, 3), }",
                               "\1\4\2\5\3\6"));
  sweep([&](const Trial& faulty) {
    const Storage dst(4, DType::float32, gpu);
    if (faulty([&] {
          const Checkpoint checkpoint(path);
          checkpoint.read({{checkpoint.tensors()[0].name, dst, Slice{1, 1, 3}}});
        })) {
      EXPECT_THAT(values_of<int>(dst), testing::ElementsAre(2, 3, 5, 6));
    }
  });
}

/// Whatever fails, the path opens a whole checkpoint: the new one if the save returned.
void sweep_save(const SaveOptions& old_options, const SaveOptions& options, Device device,
                const fs::path& parent) {
  const Arrays old = arrays_of(1, Device::cpu());
  const Arrays arrays = arrays_of(2, device);
  constexpr auto owner_only = fs::perms::owner_read | fs::perms::owner_write;
  sweep([&](const Trial& faulty) {
    const TemporaryFolder folder(parent);
    const fs::path path = folder.path() / "model.safetensors";
    for (const fs::path& file : save(path, old, old_options)) {
      fs::permissions(file, owner_only);
    }
    const std::vector<std::string> before = folder.entries();
    std::vector<fs::path> written;
    const bool saved = faulty([&] { written = save(path, arrays, options); });
    const Arrays found = load(path);
    EXPECT_TRUE(hold(found, 2) || (!saved && hold(found, 1)));
    for (const std::string& entry : folder.entries()) {
      EXPECT_EQ(fs::status(folder.path() / entry).permissions(), owner_only) << entry;
    }
    if (faulty.source() == Source::system) {
      return;  // Removing a file may have failed too.
    }
    if (saved) {
      EXPECT_EQ(folder.entries().size(), written.size());
    } else {
      EXPECT_TRUE(hold(found, 1));
      EXPECT_EQ(folder.entries(), before);
    }
  });
}

TEST_F(Faults, SavingAFileOverAFile) {
  sweep_save({}, {.metadata = {{"key", "value"}}, .dtype = DType::float16}, gpu,
             fs::temp_directory_path());
}

TEST_F(Faults, SavingAFileOverShards) { sweep_save({.shard_bytes = 16}, {}, cpu, quick_folder()); }

TEST_F(Faults, SavingShardsOverAFile) { sweep_save({}, {.shard_bytes = 16}, cpu, quick_folder()); }

TEST_F(Faults, SavingShardsOverShards) {
  sweep_save({.shard_bytes = 16}, {.shard_bytes = 16}, cpu, quick_folder());
}

TEST_F(Faults, OneShardNeverReplacesItsCheckpoint) {
  const TemporaryFolder folder(quick_folder());
  const fs::path path = folder.path() / "model.safetensors";
  const Checkpoint shard(save(path, arrays_of(1, cpu), {.shard_bytes = 16}).front());
  sweep([&](const Trial& faulty) {
    bool saved = false;
    faulty([&] {
      try {
        shard.save(path);
        saved = true;
      } catch (const ValueError&) {
        saved = false;
      }
    });
    EXPECT_FALSE(saved);
    EXPECT_TRUE(hold(load(path), 1));
  });
}

TEST_F(Faults, ConvertingAFileInPlace) {
  const TemporaryFolder folder(quick_folder());
  const fs::path path = folder.path() / "a.npy";
  const Arrays arrays{{"a", Array(TypedStorage<float>({1, 2}), {2})}};
  sweep([&](const Trial& faulty) {
    save(path, arrays);
    const bool saved = faulty([&] { Checkpoint(path).save(path, {.dtype = DType::float16}); });
    const Array found = load(path).begin()->second;
    EXPECT_TRUE(!saved || found.dtype() == DType::float16);
    EXPECT_THAT(values_of<int>(found), testing::ElementsAre(1, 2));
  });
}

TEST_F(Faults, AFailedMappingLeavesFilesAsTheyWere) {
  sweep([&](const Trial& faulty) {
    const TemporaryFolder folder(quick_folder());
    const fs::path old = folder.write("old", "abcd");
    const fs::path fresh = folder.path() / "new";
    const auto map = [&](const fs::path& path, const MapOptions& options) {
      std::optional<Storage> storage;
      if (faulty([&] { storage = Storage::map_file(path, DType::uint8, options); })) {
        EXPECT_EQ(cast<int>(storage->get(0)), path == old ? 'a' : 0);
        faulty([&] { options.shared ? storage->flush() : void(); });
      }
      return storage.has_value();
    };
    map(old, {});
    map(old, {.device = gpu});
    const bool grown = map(old, {.size = 8, .shared = true});
    const bool made = map(fresh, {.size = 8, .shared = true});
    EXPECT_EQ(read_file(old), std::string("abcd\0\0\0\0", grown ? 8 : 4));
    EXPECT_EQ(fs::exists(fresh), made);
  });
}

}  // namespace
}  // namespace tonnage::test
