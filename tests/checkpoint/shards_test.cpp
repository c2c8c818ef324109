#include "support/files.hpp"
#include "support/storages.hpp"

namespace tonnage::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;
using testing::Pair;

class Shards : public testing::Test {
 protected:
  static std::string holding(const std::string& name) {
    return safetensors_of({{name, "U8", {2}, random_bytes(2)}});
  }

  fs::path index(const std::string& text) const {
    return folder.write("model.safetensors.index.json", text);
  }

  std::vector<std::string> names(const std::string& variant = "") {
    std::vector<std::string> found;
    const WarningHandler handler = [&](const std::string& line) { warnings.push_back(line); };
    for (const TensorInfo& tensor : Checkpoint(folder.path(), {variant, handler}).tensors()) {
      found.push_back(tensor.name);
    }
    return found;
  }

  TemporaryFolder folder;
  std::vector<std::string> warnings;
};

TEST_F(Shards, OpenByTheIndexTheFolderOrTheJoinedName) {
  folder.write("1", safetensors_with_header(R"({"__metadata__":{"format":"pt"},
      "a":{"dtype":"U8","shape":[],"data_offsets":[0,1]},"unlisted":{"dtype":"U8","shape":[],"data_offsets":[1,2]}})",
                                            "xy"));
  folder.write("sub/2", holding("b"));
  const fs::path path = index(
      "\xEF\xBB\xBF{\"metadata\":{\"total_size\":1,\"step\":7},\r\n"
      R"("weight_map":{"b":"./sub/2","a":"1"},"other":[{"a":1}]})");
  for (const fs::path& way : {path, folder.path(), folder.path() / "model.safetensors"}) {
    const Checkpoint checkpoint(way);
    EXPECT_THAT(checkpoint.metadata(), ElementsAre(Pair("format", "pt"), Pair("step", "7")));
    const auto arrays = checkpoint.load();
    ASSERT_THAT(arrays, ElementsAre(Key("a"), Key("b"), Key("unlisted")));
    EXPECT_EQ(bytes_of(arrays.at("b")), random_bytes(2));
  }
}

TEST_F(Shards, AHuggingFaceCacheOpensThroughItsLinks) {
  folder.write("blobs/01", R"({"weight_map":{"a":"part.safetensors"}})");
  folder.write("blobs/02", holding("a"));
  folder.write("snapshots/old/model.safetensors", holding("stale"));
  folder.write("refs/main", "new\n");
  const fs::path snapshot = folder.write("snapshots/new/config.json", "{}").parent_path();
  fs::create_symlink("../../blobs/01", snapshot / "model.safetensors.index.json");
  fs::create_symlink("../../blobs/02", snapshot / "part.safetensors");
  EXPECT_THAT([&] { save(folder.path(), {}); }, fails_with<ValueError>("Hugging Face cache"));
  for (const fs::path& way : {folder.path(), snapshot, snapshot / "model.safetensors.index.json"}) {
    EXPECT_THAT(load(way), ElementsAre(Key("a")));
  }
}

TEST_F(Shards, AFolderOpensOnlyIfItsCheckpointIsPlain) {
  const fs::path& path = folder.path();
  expect_malformed(path, path, "no checkpoint");
  folder.write("pytorch_model.bin", "");
  folder.write("adapter.safetensors", holding("a"));
  expect_malformed(path, path / "pytorch_model.bin", "is the download complete");
  fs::remove(path / "pytorch_model.bin");
  folder.write("._adapter.safetensors", "");
  EXPECT_THAT(load(path), ElementsAre(Key("a")));
  folder.write("adapter.fp16.safetensors", holding("b"));
  expect_malformed(path, path, "2 candidates");
  folder.write("model-00001-of-00002.safetensors", holding("c"));
  expect_malformed(path, path, "but no index");
  folder.write("model.safetensors.index.fp16.json",
               R"({"weight_map":{"c":"model-00001-of-00002.safetensors"}})");
  EXPECT_THAT(load(path), ElementsAre(Key("c")));
  folder.write("model.safetensors", holding("d"));
  EXPECT_THAT(load(path), ElementsAre(Key("d")));
}

TEST_F(Shards, AFolderOfSeveralOpensWhatTransformersOrDiffusersWould) {
  for (const auto& [base, winner] :
       {std::pair<std::string, std::string>{"diffusion_pytorch_model", "sharded"},
        {"model", "single"}}) {
    folder.write(base + ".fp16.safetensors", holding("half"));
    folder.write(base + ".safetensors.index.bf16.json", R"({"weight_map":{"brain":"2"}})");
    folder.write("2", holding("brain"));
    folder.write(base + ".safetensors", holding("single"));
    EXPECT_THAT(names(), ElementsAre("single"));
    EXPECT_THAT(names("fp16"), ElementsAre("half"));
    EXPECT_THAT(names("bf16"), ElementsAre("brain"));
    EXPECT_THAT([&] { names("fp8"); }, fails_with<FormatError>("no variant \"fp8\""));
    EXPECT_THAT(warnings, ElementsAre());
    folder.write(base + ".safetensors.index.json", R"({"weight_map":{"sharded":"1"}})");
    folder.write("1", holding("sharded"));
    EXPECT_THAT(names(), ElementsAre(winner));
    EXPECT_THAT(std::exchange(warnings, {}), ElementsAre(HasSubstr("beside it")));
  }
}

TEST_F(Shards, AnIndexThatDisagreesWithItsShardsOpensWithWarnings) {
  const auto shard = [](char own, std::byte value) {
    return safetensors_of({{"both", "U8", {}, {value}}, {{own}, "U8", {}, {value}}});
  };
  folder.write("1", shard('a', std::byte{1}));
  folder.write("2", shard('b', std::byte{2}));
  for (const int named : {1, 2}) {
    index(R"({"weight_map":{"a":"1","b":"2","both":")" + std::to_string(named) + "\"}}");
    EXPECT_TRUE(holds_only(load(folder.path()).at("both"), named));
  }
  index(R"({"weight_map":{"a":"2","gone\n":"1","both":"1"}})");
  EXPECT_THAT(names(), ElementsAre("both", "a", "b"));
  EXPECT_THAT(warnings,
              ElementsAre(HasSubstr("\"both\" has a second copy"), HasSubstr("\"a\" is taken"),
                          HasSubstr(R"("gone\x0a" is in no shard)")));
}

TEST_F(Shards, AnIndexOfNoShardsConvertsToAnEmptyFile) {
  const fs::path result = folder.path() / "result.safetensors";
  Checkpoint(index(R"({"weight_map":{}})")).save(result);
  EXPECT_TRUE(load(result).empty());
}

TEST_F(Shards, ABadIndexIsRefusedWithItsCause) {
  folder.write("1", holding("a"));
  folder.write("2", holding("a"));
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"({"weight_map":{"a":"../1"}})", "outside the index's folder"},
           {R"({"weight_map":{"a":"sub/../../1"}})", "outside the index's folder"},
           {R"({"weight_map":{"a":")" + (folder.path() / "1").string() + "\"}}",
            "outside the index's folder"},
           {R"({"weight_map":{"a":"1\u0000"}})", "not a file's name"},
           {R"({"weight_map":{"a":["1"]}})", "not a string"},
           {R"({"weight_map":{"a":"1","a":"2"}})", "\"a\" twice"},
           {R"({"weight_map":{"a":"1"},"weight_map":{}})", "\"weight_map\" twice"},
           {R"({"weight_map":{"a":"1")", "is the download complete?"},
           {R"({"weight_map":["1"]})", "no \"weight_map\" object"},
           {R"({"hidden_size":768})", "no \"weight_map\" object"},
           {"version https://git-lfs.github.com/spec/v1\n", "Git LFS"},
           {std::string(100'000, '['), "nested more than"}}) {
    const fs::path path = index(text);
    expect_malformed(path, path, cause);
  }
  const fs::path path = index(R"({"weight_map":{"a":"1","b":"gone"}})");
  EXPECT_THAT([&] { load(path); },
              fails_with<SystemError>("index.json: can't open its shard \"gone\": No such file"));
  expect_malformed(path, folder.write("gone", "abc"), "is the download complete?");
  fs::resize_file(path, 100'000'001);
  expect_malformed(path, path, "over the limit of 100 MB");
}

}  // namespace
}  // namespace tonnage::test
