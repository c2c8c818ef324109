#include <set>

#include "cli/command.hpp"

namespace tonnage::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

class ConvertVerb : public CommandTest {
 protected:
  ConvertVerb() {
    save(folder.path() / "m/",
         {{"big\n", Array(TypedStorage<float>({1, 1e6}), {2})},
          {"small", Array(TypedStorage<float>({2}), {1})}},
         {.metadata = {{"format", "pt"}}, .shard_bytes = 8});
  }

  /// In order, those in subfolders too.
  std::set<std::string> files_in(const std::string& subfolder) const {
    std::set<std::string> files;
    for (const auto& entry : fs::recursive_directory_iterator(folder.path() / subfolder)) {
      if (!entry.is_directory()) {
        files.insert(entry.path().lexically_relative(folder.path() / subfolder));
      }
    }
    return files;
  }

  std::string text_in(const std::string& file) const { return read_file(folder.path() / file); }
};

TEST_F(ConvertVerb, WritesAFileOrShards) {
  const Json report = json("convert m parts --dtype float16 --keep 'b*' --shard-size 8B");
  EXPECT_EQ(report["files"].size(), 3);
  EXPECT_EQ(report["file"], "parts/model.safetensors.index.json");
  EXPECT_EQ(report["overflowed"], Json::array());
  EXPECT_EQ(json("inspect parts")["metadata"], (Json{{"format", "pt"}}));
  EXPECT_EQ(json("load parts")["bytes"], 10);
  EXPECT_EQ(json("convert m one.safetensors")["files"], Json{"one.safetensors"});
  expect_failure("convert m x --shard-size -1", "--shard-size");
  expect_failure("convert m x.npy", "x.npy: a .npy file holds one array");
}

TEST_F(ConvertVerb, CopiesEmptySideFilesAndNotesAnotherModels) {
  for (const char* name : {"m/params.json", "m/__init__.py", "m/vocab.index.json"}) {
    folder.write(name, "");
  }
  EXPECT_EQ(run("convert m new").err, "");
  EXPECT_THAT(files_in("new"),
              testing::IsSupersetOf({"__init__.py", "params.json", "vocab.index.json"}));
  folder.write("new/tokenizer.json", "{}");
  EXPECT_THAT(
      run("convert m new --force").err,
      testing::MatchesRegex("[^\n]*new/tokenizer.json: this is not from the source[^\n]*\n"));
}

TEST_F(ConvertVerb, LeavesTheConfigsDtypeIfAKeptTensorWouldOverflowIt) {
  folder.write("m/config.json", R"({"dtype": "float32"})");
  EXPECT_THAT(run("convert m half --dtype fp16 --keep 'b*'").err, HasSubstr("its dtype stays"));
  EXPECT_THAT(text_in("half/config.json"), HasSubstr("float32"));
  EXPECT_EQ(run("convert m/model.safetensors.index.json m --dtype bf16 --keep 'b*'").status, 0);
  EXPECT_THAT(text_in("m/config.json"), HasSubstr("bfloat16"));
}

TEST_F(ConvertVerb, TakesOnlySomeTensorsButDropsTheSourcesOnlyIfForced) {
  EXPECT_EQ(json("load m --only 's*'")["tensors"], 1);
  EXPECT_EQ(json("convert m part.safetensors --only 's*' --dtype fp16")["tensors"], 1);
  EXPECT_TRUE(holds_only(load(folder.path() / "part.safetensors").at("small"), 2));
  expect_failure("load m --only small --only typo", "\"typo\" to select matches no tensor");
  expect_failure("convert m m --only small", "drop the tensors that are not selected");
  expect_failure("convert m m/model.safetensors --only small", "not selected");
  expect_failure("convert m m --only typo --force", "matches no tensor");
  EXPECT_EQ(json("load m --only small --keep 'b*'")["tensors"], 1);
  EXPECT_EQ(json("load m")["tensors"], 2);
  EXPECT_EQ(run("convert m m --only small --force").status, 0);
  EXPECT_EQ(json("load m")["tensors"], 1);
}

TEST_F(ConvertVerb, ReplacesAFileThatIsNoCheckpointOnlyIfForced) {
  folder.write("vocab.txt", "a\nb\n");
  expect_failure("convert m vocab.txt", "no checkpoint");
  EXPECT_EQ(text_in("vocab.txt"), "a\nb\n");
  EXPECT_EQ(run("convert m vocab.txt --force").status, 0);
  EXPECT_EQ(run("convert m vocab.txt").status, 0);
}

TEST_F(ConvertVerb, StopsAtAMistakeUnlessForced) {
  expect_failure("convert m new --dtype float16", R"("big\x0a" has values that overflow)");
  expect_failure("convert m new --dtype bfloat16 --keep typo", "matches no tensor");
  EXPECT_FALSE(fs::exists(folder.path() / "new"));
  EXPECT_THAT(run("convert m new --dtype float16 --force").err,
              testing::MatchesRegex("tonnage: note: tensor \"big.x0a\" overflowed[^\n]*\n"));
  EXPECT_THAT(values_of<float>(load(folder.path() / "new").at("big\n")), ElementsAre(1, INFINITY));
}

TEST_F(ConvertVerb, ReplacesAnotherCheckpointOnlyIfForcedAndListsWhatItRemoves) {
  const auto before = files_in("m");
  EXPECT_EQ(json("convert m m --dtype bf16")["removed"], Json::array());
  EXPECT_EQ(files_in("m"), before);
  save(folder.path() / "m/adapter_model.safetensors",
       {{"lora", Array(TypedStorage<float>({1}), {1})}});
  expect_failure("convert m/adapter_model.safetensors m", "remove \"model-00001-of-00002");
  const Result forced = run("convert m/adapter_model.safetensors m --force");
  for (const std::string& file : before) {
    EXPECT_THAT(forced.err, HasSubstr("removed m/" + file));
  }
}

TEST_F(ConvertVerb, AModelsFolderGivesAModelsFolder) {
  folder.write("m/config.json",
               R"({"a": "\"dtype\": null}", "limit": [Infinity], "torch_dtype" : "float32",
    "text_config": {"dtype": null}, "quantization_config": {"x": {"dtype": "float16"}}})");
  for (const std::string name :
       {"tokenizer.json", "spiece.model", "head.pt", "1_Pooling/config.json", "pytorch_model.bin",
        "pytorch_model.bin.index.json", "tf_model.h5", "flax_model.msgpack", "onnx/model.onnx",
        "model.fp16.safetensors", "consolidated.safetensors", ".git/HEAD"}) {
    folder.write("m/" + name, name);
  }
  fs::resize_file(folder.write("m/optimizer.pt", ""), 2 << 20);
  folder.write("m/.blob", "merges");
  fs::create_symlink(".blob", folder.path() / "m/merges.txt");
  EXPECT_THAT(run("convert m half --dtype bf16").err,
              testing::MatchesRegex("tonnage: note: [^\n]*optimizer.pt: left out[^\n]*\n"));
  EXPECT_THAT(files_in("half"),
              ElementsAre("1_Pooling/config.json", "config.json", "head.pt", "merges.txt",
                          "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors",
                          "model.safetensors.index.json", "spiece.model", "tokenizer.json"));
  EXPECT_EQ(text_in("half/merges.txt"), "merges");
  EXPECT_EQ(text_in("half/config.json"),
            R"({"a": "\"dtype\": null}", "limit": [Infinity], "torch_dtype" : "bfloat16",
    "text_config": {"dtype": "bfloat16"}, "quantization_config": {"x": {"dtype": "float16"}}})");

  folder.write("mine/tokenizer.json", "mine");
  expect_failure("convert m mine", "mine/tokenizer.json: the model's own would replace");
  EXPECT_THAT(files_in("mine"), ElementsAre("tokenizer.json"));
}

TEST_F(ConvertVerb, AShardedFolderKeepsItsDivision) {
  json("convert m same --dtype bf16");
  EXPECT_EQ(files_in("same"), files_in("m"));
  EXPECT_THAT(read_file(folder.path() / "same/model-00002-of-00002.safetensors"),
              HasSubstr("small"));
  EXPECT_EQ(json("convert m anew --shard-size 1GB")["files"].size(), 2);
}

TEST_F(ConvertVerb, LeavesOutSideFilesThatLinkOutOfTheFolder) {
  const fs::path model = folder.write("m/config.json", "{}").parent_path();
  folder.write("private/key", "secret");
  folder.write("m/.git/config", "token");
  fs::create_symlink("../private/key", model / "NOTICE");
  fs::create_symlink("NOTICE", model / "through.txt");
  fs::create_symlink(".git/config", model / "settings.txt");
  fs::create_directory_symlink("../private", model / "1_Pooling");
  const fs::path shard = "model-00001-of-00002.safetensors";
  fs::rename(model / shard, folder.path() / shard);
  fs::create_symlink(".." / shard, model / shard);
  fs::create_directory_symlink("m", folder.path() / "alias");
  const Result result = run("convert alias made");
  for (const std::string entry : {"NOTICE", "through.txt", "settings.txt", "1_Pooling/key"}) {
    EXPECT_THAT(result.err, HasSubstr(entry + ": left out, as it is a link"));
    EXPECT_FALSE(fs::exists(folder.path() / "made" / entry));
  }
  EXPECT_EQ(text_in("made/config.json"), "{}");
  EXPECT_EQ(json("load made")["tensors"], 2);

  fs::remove(model / "config.json");
  fs::create_symlink("../private/key", model / "config.json");
  EXPECT_THAT(run("convert m second --dtype bf16").err, HasSubstr("wouldn't load without it"));
  EXPECT_THAT(run("convert m second --dtype bf16 --force").err, HasSubstr("config.json: left out"));
  EXPECT_FALSE(fs::exists(folder.path() / "second/config.json"));
  expect_failure("convert m third --quantize fp8-channel", "no file within its folder");
}

TEST_F(ConvertVerb, FollowsLinksWithinAHubCache) {
  const fs::path repository = folder.path() / "hub/models--a--b";
  const fs::path snapshot = repository / "snapshots/abc";
  folder.write("hub/models--a--b/blobs/1", "{}");
  folder.write("hub/blobs/ff/2", "shared");
  folder.write("token", "secret");
  fs::create_directories(snapshot);
  fs::rename(folder.path() / "m", snapshot / "part");
  fs::create_symlink("../../blobs/ff/2", repository / "blobs/2");
  fs::create_symlink("../../../blobs/1", snapshot / "part/config.json");
  fs::create_symlink("../../../blobs/2", snapshot / "part/tokenizer.json");
  fs::create_symlink(folder.path() / "token", snapshot / "part/NOTICE");
  EXPECT_THAT(run("convert hub/models--a--b/snapshots/abc/part made").err,
              testing::MatchesRegex("[^\n]*NOTICE: left out[^\n]*\n"));
  EXPECT_EQ(text_in("made/config.json"), "{}");
  EXPECT_EQ(text_in("made/tokenizer.json"), "shared");
}

TEST_F(ConvertVerb, ACopyIsNoMoreReadableThanItsSourceAndItsOwnerCanWriteIt) {
  using enum fs::perms;
  fs::permissions(folder.write("m/config.json", "{}"), owner_read);
  fs::permissions(folder.write("m/vocab.txt", "a"), owner_read | group_read | others_read);
  json("convert m made");
  const auto permissions = [&](const char* file) {
    return fs::status(folder.path() / file).permissions();
  };
  EXPECT_EQ(permissions("made/config.json"), owner_read | owner_write);
  EXPECT_EQ(permissions("made/vocab.txt"),
            permissions("made/model.safetensors.index.json") & ~(group_write | others_write));
}

TEST_F(ConvertVerb, QuantisesOnlyForAConfigThatCanDeclareIt) {
  save(folder.path() / "m/", {{"layers.0.up.weight", Array(TypedStorage<float>({1, 2}), {1, 2})}});
  for (const char* const config : {"", " \n", "[]", R"({"model_type": "x")"}) {
    folder.write("m/config.json", config);
    expect_failure("convert m made --quantize fp8-channel --force", "can't declare");
  }
  folder.write("m/config.json", R"({"architecture": "vit_small", "pretrained_cfg": {}})");
  expect_failure("convert m made --quantize fp8-channel", "timm couldn't load");
  expect_failure("convert m made --shard-size 1GB", "only from a single file");
  folder.write("m/config.json", R"({"model_type": "a", "text_config": {"model_type": "zamba"}})");
  expect_failure("convert m made --quantize fp8-channel", "transformers can't load");
  EXPECT_FALSE(fs::exists(folder.path() / "made"));
  EXPECT_THAT(run("convert m forced --quantize fp8-channel --force").err,
              HasSubstr("note: forced: transformers can't load"));
  folder.write("m/config.json", R"({"limits": [-Infinity, NaN]})");
  json("convert m made --quantize fp8-channel");
  EXPECT_THAT(text_in("made/config.json"), HasSubstr("compressed-tensors"));
}

TEST_F(ConvertVerb, MistralsOwnFolderKeepsItsNamesAndItsParamsStayTrue) {
  folder.write("own/params.json", R"({"dim": 2, "quantization": {"qformat_weight": "fp8_e4m3"}})");
  save(folder.path() / "own/consolidated.safetensors",
       {{"layers.0.wq.weight", Array(TypedStorage<float>({1, 2}), {1, 2})}},
       {.quantize = "fp8-channel"});
  json("convert own plain --dequantize");
  EXPECT_THAT(files_in("plain"), ElementsAre("consolidated.safetensors", "params.json"));
  EXPECT_EQ(text_in("plain/params.json"), R"({"dim": 2})");
  expect_failure("convert plain made --quantize fp8-channel", "params.json couldn't load");
}

TEST_F(ConvertVerb, WritesAPartOfAModelAsAModelOnlyIfForced) {
  folder.write("m/config.json", "{}");
  expect_failure("convert m part --only small", "random weights");
  EXPECT_EQ(json("convert m part.safetensors --only small")["tensors"], 1);
  EXPECT_EQ(json("convert m part --only small --force")["tensors"], 1);
}

TEST_F(ConvertVerb, CountsNoTensorAsConvertedThatStaysFloat32) {
  save(folder.path() / "mixed.safetensors", {{"bias", Array(TypedStorage<float>({1}), {1})},
                                             {"weight", Array(Storage(8, DType::float16), {8})}});
  const Result result = run("convert mixed.safetensors out.safetensors --dtype fp16");
  EXPECT_THAT(result.err, HasSubstr("\"bias\" stays float32"));
  EXPECT_THAT(result.out, HasSubstr("20 B, 0 converted"));
  EXPECT_EQ(json("convert mixed.safetensors out.safetensors --dtype fp16 --force")["converted"], 1);
}

TEST_F(ConvertVerb, InPlaceCorrectsTheConfigUnlessItMakesAVariant) {
  const std::string config = R"({"model_type": "gpt2"})";
  folder.write("m/config.json", config);
  expect_failure("convert m other --variant bf16", "no variant \"bf16\"");
  EXPECT_EQ(json("convert m m --dtype bf16 --variant bf16")["file"],
            "m/model.safetensors.index.bf16.json");
  EXPECT_EQ(text_in("m/config.json"), config);
  EXPECT_EQ(json("load m --variant bf16")["bytes"], 6);
  EXPECT_EQ(json("inspect m")["bytes"], 12);
  EXPECT_EQ(json("convert m other --variant bf16")["file"],
            "other/model.safetensors.index.bf16.json");
  json("convert m m --dtype bf16");
  EXPECT_EQ(Json::parse(text_in("m/config.json")),
            (Json{{"model_type", "gpt2"}, {"dtype", "bfloat16"}}));
}

TEST_F(ConvertVerb, NoOtherVerbWritesOverACheckpoint) {
  folder.write("t.csv", "op,id,bytes\na,0,5\n");
  json("convert m/model.safetensors weights");
  for (const std::string target :
       {"weights", "m/model.safetensors", "m/model.safetensors.index.json"}) {
    expect_failure("replay t.csv --plot " + target, "looks like a checkpoint");
  }
  EXPECT_EQ(json("load weights")["bytes"], json("load m")["bytes"]);
}

}  // namespace
}  // namespace tonnage::test
