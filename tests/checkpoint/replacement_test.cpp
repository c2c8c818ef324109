// A save removes only what it was asked to replace.
#include <numeric>
#include <tonnage/interop/saves.hpp>

#include "checkpoint/saved_model.hpp"

namespace tonnage::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

class Replacing : public SavedModel {
 protected:
  static constexpr std::size_t two_shards = 800;

  void expect_refused(const std::function<void()>& call, const std::string& cause) const {
    const auto contents = [&] {
      std::map<std::string, std::string> files;
      for (const std::string& entry : folder.entries()) {
        if (fs::is_regular_file(folder.path() / entry)) {
          files[entry] = read_file(folder.path() / entry);
        }
      }
      return files;
    };
    const auto before = contents();
    EXPECT_THAT(call, fails_with<ValueError>(cause));
    EXPECT_EQ(contents(), before);
  }

  void copy_released(const std::string& sample) const {
    fs::copy(fs::path(TONNAGE_TEST_DATA) / "released/87bcd4d" / sample, folder.path());
  }

  const std::string index = "model.safetensors.index.json";
  const std::vector<std::string> usual_names{"model-00001-of-00002.safetensors",
                                             "model-00002-of-00002.safetensors", index};
};

void drop_in(const fs::path& path, const std::map<std::string, Array>& arrays,
             const SaveOptions& options = {}) {
  detail::save_file(path, {arrays.begin(), arrays.end()}, options, false);
}

TEST_F(Replacing, ShardsAlwaysEndUnderTheUsualNames) {
  save(path, model(0));
  for (const float round : {1.0F, 2.0F, 3.0F}) {
    EXPECT_EQ(save(path, model(round), {.shard_bytes = two_shards}).back(), folder.path() / index);
    EXPECT_EQ(folder.entries(), usual_names);
    EXPECT_EQ(value(), round);
  }
  EXPECT_EQ(save(folder.path() / index, model(4), {.shard_bytes = 1}).size(), 4);
  EXPECT_EQ(folder.entries().size(), 4);
  const TemporaryFolder other;
  const Checkpoint source(save(other.path(), model(5)).back());
  const auto removed = detail::convert(source, folder.path(), {.force = true}).removed;
  EXPECT_THAT(folder.entries(), ElementsAre("model.safetensors"));
  EXPECT_EQ(removed.size(), 4);
  EXPECT_EQ(value(), 5);
}

TEST_F(Replacing, AFileLeavesTheShardsBesideIt) {
  save(path, model(1), {.shard_bytes = two_shards});
  for (int round = 0; round < 2; ++round) {
    Checkpoint(folder.path()).save(path, {.dtype = DType::float16});
  }
  save(path, model(2));
  drop_in(path, model(3));
  EXPECT_EQ(value(), 3);
  EXPECT_EQ(value(index), 1);
  EXPECT_EQ(load(folder.path() / index).at("c").dtype(), DType::float32);
  expect_refused([&] { Checkpoint(folder.path()).save(folder.path()); }, "more than the source");
}

TEST_F(Replacing, AFileThatAnIndexWouldHideIsRefusedAndOnlyADropInWarns) {
  const fs::path file = folder.path() / "diffusion_pytorch_model.safetensors";
  save(file, model(1), {.shard_bytes = two_shards});
  expect_refused([&] { save(file, model(2)); }, "save to its folder");
  std::string warning;
  drop_in(file, model(2), {.on_warning = [&](const auto& line) { warning = line; }});
  EXPECT_THAT(warning, HasSubstr("readers would open"));
  EXPECT_EQ(value(), 1);
  save(folder.path(), model(3));
  EXPECT_THAT(folder.entries(), ElementsAre(file.filename()));
  EXPECT_EQ(value(), 3);
}

TEST_F(Replacing, AListedShardIsRefusedExceptToADropIn) {
  const auto files = save(folder.path() / "net.safetensors", model(1), {.shard_bytes = 1});
  const Checkpoint shard(files[0]);
  for (const fs::path& target : {files[0], files[1]}) {
    expect_refused([&] { shard.save(target, {.force = true}); },
                   "a shard that \"net.safetensors.index");
  }
  for (const fs::path& target : {folder.path() / "net.safetensors", files.back()}) {
    expect_refused([&] { shard.save(target); }, "more than the source");
  }
  expect_refused([&] { shard.save(files[0], {.shard_bytes = 1}); }, "a shard");
  drop_in(files[0], {{"a", model(2).at("a")}});
  EXPECT_TRUE(holds_only(load(folder.path()).at("a"), 2));
}

TEST_F(Replacing, ShardsThatASecondIndexListsAreNeverChanged) {
  save(path, model(1), {.shard_bytes = two_shards});
  fs::copy_file(folder.path() / index, folder.path() / "backup.index.json");
  expect_refused([&] { save(path, model(2), {.shard_bytes = two_shards}); }, "lists too");
  save(folder.path(), model(2));
  EXPECT_EQ(value("backup.index.json"), 1);
}

TEST_F(Replacing, AnotherCheckpointIsProtectedOnRequest) {
  save(path, model(1));
  const Checkpoint adapter(save(folder.path() / "adapter_model.safetensors", model(2)).back());
  expect_refused([&] { detail::convert(adapter, folder.path(), {}); },
                 "remove \"model.safetensors\"");
  detail::convert(Checkpoint(path), folder.path(), {});
  detail::convert(adapter, folder.path(), {.force = true});
  EXPECT_EQ(value(), 2);
}

TEST_F(Replacing, ASourceIsKnownUnderAnyNameAndKeepsAllThatItHolds) {
  Arrays arrays = model(1);
  arrays.at("b").storage().set(7, 1e6);
  save(path, arrays);
  const TemporaryFolder elsewhere;
  fs::create_symlink(path, elsewhere.path() / "link.safetensors");
  const Checkpoint linked(elsewhere.path());
  for (const fs::path& target : {path, folder.path()}) {
    expect_refused([&] { linked.save(target, {.dtype = DType::float16}); }, "overflow float16");
    expect_refused([&] { linked.save(target, {.dtype = DType::float8_e5m2, .keep = {"b"}}); },
                   "narrow it to fp8");
    expect_refused([&] { linked.save(target, {.keep = {"typo"}}); }, "matches no tensor");
  }
  linked.save(path, {.dtype = DType::float8_e5m2, .keep = {"b", "typo"}, .force = true});
  EXPECT_EQ(load(path).at("a").dtype(), DType::float8_e5m2);
}

TEST_F(Replacing, ANpyFileKeepsASecondArray) {
  const std::string one =
      npy_with_header("{'descr':'<f4','fortran_order':False,'shape':(1,)}", "abcd");
  const fs::path file = folder.write("x.npy", one + one);
  expect_refused([&] { Checkpoint(file).save(file); }, "that follow its array");
  Checkpoint(file).save(folder.path() / "first.npy");
  Checkpoint(file).save(file, {.force = true});
  EXPECT_EQ(read_file(file), read_file(folder.path() / "first.npy"));
}

TEST_F(Replacing, NothingInAHuggingFaceCacheIsReplaced) {
  const fs::path blob = folder.write("models--a--b/blobs/0", "weights");
  const fs::path snapshot =
      folder.write("models--a--b/snapshots/abc/unet/config.json", "{}").parent_path();
  fs::create_directory_symlink(snapshot, folder.path() / "link");
  for (const fs::path& target : {blob, snapshot, snapshot / "x.safetensors", snapshot / "new/",
                                 folder.path() / "link", folder.path() / "models--a--b"}) {
    expect_refused([&] { drop_in(target, model(1), {.force = true}); }, "Hugging Face cache");
  }
}

TEST_F(Replacing, AVariantHasTheUsualNamesAndLeavesTheOthers) {
  save(path, model(1), {.shard_bytes = two_shards});
  const std::string variant_index = "model.safetensors.index.fp16.json";
  float round = 1;
  for (const auto& [entry, variant] : {std::pair<std::string, std::string>{"", "fp16"},
                                       {"model.safetensors", "fp16"},
                                       {"model.fp16.safetensors", ""},
                                       {variant_index, ""}}) {
    save(folder.path() / entry, model(++round), {.shard_bytes = two_shards, .variant = variant});
    EXPECT_THAT(folder.entries(),
                ElementsAre(usual_names[0], usual_names[1], "model.fp16-00001-of-00002.safetensors",
                            "model.fp16-00002-of-00002.safetensors", variant_index, index));
    EXPECT_EQ(value("", "fp16"), round);
    EXPECT_EQ(value(), 1);
  }
  expect_refused([&] { save(folder.path() / variant_index, {}, {.variant = "bf16"}); }, "another");
  expect_refused([&] { save(path, {}, {.variant = "../x"}); }, "part of a file's name");
  EXPECT_EQ(
      save(folder.path() / "qwen2.5.safetensors", model(1), {.shard_bytes = 1}).back().filename(),
      "qwen2.5.safetensors.index.json");
}

TEST_F(Replacing, WhatTheFirstReleaseSavedOpensWholeAndIsReplacedWhole) {
  const auto expect_whole = [&](const std::string& entry, const std::string& variant) {
    const Arrays arrays = load(folder.path() / entry, {.variant = variant});
    ASSERT_EQ(arrays.size(), 3);
    for (int number = 0; number < 3; ++number) {
      const Array& array = arrays.at("w" + std::to_string(number));
      std::vector<float> expected(24);
      std::iota(expected.begin(), expected.end(), static_cast<float>(number));
      EXPECT_EQ(array.shape(), (Shape{2, 3, 4}));
      EXPECT_EQ(values_of<float>(array), expected);
    }
  };
  const std::string old_index = "model.fp16.safetensors.index.json";
  copy_released("variant");
  expect_whole("", "");
  copy_released("saved-twice");
  for (int round = 0; round < 2; ++round) {
    for (const std::string& entry :
         {std::string(), index, old_index, std::string("model.fp16.safetensors")}) {
      expect_whole(entry, "");
    }
    expect_whole("", "fp16");
    if (round == 0) {  // The default's shards have the names that this variant needs.
      expect_refused([&] { save(path, model(1), {.shard_bytes = two_shards, .variant = "v2"}); },
                     "lists too");
    }
    Checkpoint(folder.path()).save(folder.path());
    Checkpoint(folder.path(), {.variant = "fp16"}).save(folder.path());
    EXPECT_THAT(folder.entries(),
                ElementsAre(usual_names[0], usual_names[1], "model.fp16-00001-of-00002.safetensors",
                            "model.fp16-00002-of-00002.safetensors",
                            "model.safetensors.index.fp16.json", index));
  }
}

TEST_F(Replacing, ATraceIsNeverWrittenOverACheckpoint) {
  const fs::path file = save(folder.path() / "weights", model(1)).back();
  for (const fs::path& target : {file, path}) {
    expect_refused([&] { RecordingAllocator::create(default_pool(Device::cpu()), target); },
                   "looks like a checkpoint");
  }
}

}  // namespace
}  // namespace tonnage::test
