#include <map>

#include "cli/command.hpp"

namespace tonnage::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;

/// The pipeline "p" has a sharded "unet", a "text" encoder, and a scheduler without weights.
class PipelineFolder : public CommandTest {
 protected:
  PipelineFolder() {
    folder.write("p/model_index.json", R"({"_class_name": ["own", "Pipeline"], "limit": Infinity,
      "unet": ["diffusers", "U"], "text": ["transformers", "T"], "scheduler": ["diffusers", "S"],
      "checker": [null, null], "sizes": [1, 2]})");
    folder.write("p/scheduler/scheduler_config.json", "{}");
    folder.write("p/text/config.json", R"({"dtype": "float32"})");
    folder.write("p/unet/config.json", "{}");
    write("p/text/model.safetensors", 1);
    write("p/unet/diffusion_pytorch_model.safetensors", 2, {.shard_bytes = 4});
  }

  fs::path at(const std::string& path) const { return folder.path() / path; }

  void write(const std::string& path, float value, const SaveOptions& options = {}) const {
    const Array array(TypedStorage<float>({value}), {1});
    save(at(path), {{"a", array}, {"b", array}}, options);
  }

  /// The values of "text.a" and "unet.b".
  std::vector<float> values(const std::string& path, const std::string& variant = "") const {
    const auto arrays = load(at(path), {.variant = variant});
    return {values_of<float>(arrays.at("text.a"))[0], values_of<float>(arrays.at("unet.b"))[0]};
  }

  std::map<std::string, std::string> tree(const std::string& path) const {
    std::map<std::string, std::string> files;
    for (const auto& entry : fs::recursive_directory_iterator(at(path))) {
      if (!entry.is_directory()) {
        files[entry.path().lexically_relative(at(path))] = read_file(entry.path());
      }
    }
    return files;
  }
};

TEST_F(PipelineFolder, ListsEachComponentUnderItsName) {
  EXPECT_THAT(load(at("p")),
              ElementsAre(Key("text.a"), Key("text.b"), Key("unet.a"), Key("unet.b")));
  EXPECT_THAT(values("p/model_index.json"), ElementsAre(1, 2));
  EXPECT_EQ(run("inspect p").err, "");
  EXPECT_EQ(run("diff p p/unet --key-a unet").status, 0);
  EXPECT_EQ(json("inspect p --key unet.a")["tensors"].size(), 1);
  expect_failure("inspect p --key scheduler", "this pipeline has weights in text, unet");
  EXPECT_EQ(json("convert p one.safetensors --only 'unet.*'")["tensors"], 2);
}

TEST_F(PipelineFolder, BecomesAFolderOfTheSameForm) {
  folder.write("p/README.md", "A pipeline");
  folder.write("p/whole.ckpt", std::string(2'000'000, 'x'));
  const Result result = run("convert p q --dtype fp16 --keep unet.a");
  EXPECT_THAT(result.out, HasSubstr("3 converted to float16"));
  EXPECT_THAT(result.err, HasSubstr("whole.ckpt: left out"));
  auto expected = tree("p");
  expected.erase("whole.ckpt");
  EXPECT_TRUE(std::ranges::equal(tree("q"), expected,
                                 [](const auto& a, const auto& b) { return a.first == b.first; }));
  EXPECT_EQ(tree("q").at("text/config.json"), R"({"dtype": "float16"})");
  EXPECT_EQ(Checkpoint(at("q")).tensor("unet.a").dtype, DType::float32);
  EXPECT_EQ(run("diff p q").status, 1);
  EXPECT_EQ(run("diff p q --tolerance 0").status, 0);
  EXPECT_EQ(json("convert p p --dtype bf16")["converted"], 4);
  EXPECT_THAT(values("p"), ElementsAre(1, 2));
}

TEST_F(PipelineFolder, TakesTheDefaultOfAComponentThatLacksTheVariant) {
  expect_failure("inspect p --variant fp16", "no component of this pipeline has the variant");
  write("p/text/model.fp16.safetensors", 3);
  EXPECT_THAT(values("p"), ElementsAre(1, 2));
  EXPECT_THAT(values("p", "fp16"), ElementsAre(3, 2));
  json("convert p p --variant fp16 --dtype fp16");
  EXPECT_EQ(Checkpoint(at("p")).tensor("unet.a").dtype, DType::float32);
  EXPECT_EQ(Checkpoint(at("p"), {.variant = "fp16"}).tensor("unet.a").dtype, DType::float16);

  fs::remove(at("p/text/model.safetensors"));
  EXPECT_THAT(values("p"), ElementsAre(3, 2));
  write("p/unet/diffusion_pytorch_model.ema.safetensors", 4);
  expect_failure("inspect p --variant ema", "neither the variant \"ema\" nor a default");
}

TEST_F(PipelineFolder, ChangesNothingUnlessEveryComponentCanBeSaved) {
  json("convert p old");
  const auto before = tree("old");
  write("p/text/model.safetensors", 5);
  write("p/unet/", 1e6);
  expect_failure("convert p new --dtype fp16", "overflow");
  EXPECT_FALSE(fs::exists(at("new")));
  expect_failure("convert p old", "this would replace another checkpoint");
  const Checkpoint source(at("p"));
  EXPECT_THROW(source.save(at("old"), {.dtype = DType::float16}), ValueError);
  const auto until_done = [](std::size_t done, std::size_t total) { return done != total; };
  EXPECT_THROW(source.save(at("old"), {.progress = until_done}), CancelledError);
  EXPECT_EQ(tree("old"), before);
  EXPECT_EQ(json("convert p old --dtype fp16 --force")["overflowed"], (Json{"unet.a", "unet.b"}));
  EXPECT_EQ(values("old")[0], 5);
}

TEST_F(PipelineFolder, RefusesAResultThatWouldNotLoadOrWouldReplaceAUsersFile) {
  expect_failure("convert p q --only 'unet.*'", "random weights");
  folder.write("mine/scheduler/scheduler_config.json", R"({"steps": 1})");
  expect_failure("convert p mine", "the model's own would replace this file");
  EXPECT_EQ(tree("mine").size(), 1);
  folder.write("notes/unet", "Mine");
  expect_failure("convert p notes --force", "notes/unet: Not a directory");
  fs::rename(at("p/text/model.safetensors"), at("p/text/other.safetensors"));
  expect_failure("convert p q", "diffusers doesn't look for weights in");
}

TEST_F(PipelineFolder, FollowsNoLinkToAnotherFolder) {
  fs::create_directory(at("q"));
  fs::create_directory_symlink("../p/unet", at("q/unet"));
  expect_failure("convert p q --dtype fp16", "q/unet is a link");
  fs::rename(at("p/scheduler"), at("private"));
  fs::create_directory_symlink("../private", at("p/scheduler"));
  expect_failure("convert p r", "scheduler is a link that leads out");
  json("convert p r --force");
  EXPECT_FALSE(fs::exists(at("r/scheduler")));
}

TEST_F(PipelineFolder, NamesWhatIsMissingOrMalformed) {
  fs::remove(at("p/text/model.safetensors"));
  EXPECT_THAT(run("inspect p").err, HasSubstr("the component \"text\" has no weights"));
  fs::remove_all(at("p/text"));
  EXPECT_THAT(run("inspect p").err, HasSubstr("the component \"text\" is missing"));
  write("p/one.safetensors", 7);
  write("p/two.safetensors", 7);
  fs::create_directory_symlink(".", at("p/text"));
  expect_failure("inspect p", "a pipeline within a pipeline");

  // The first pipelines kept their one model beside the index.
  fs::remove(at("p/text"));
  fs::remove_all(at("p/unet"));
  fs::remove(at("p/two.safetensors"));
  EXPECT_THAT(load(at("p/model_index.json")), ElementsAre(Key("a"), Key("b")));
  fs::remove(at("p/one.safetensors"));
  expect_failure("inspect p", "no component with weights");
  folder.write("p/model_index.json", R"({"../p": ["diffusers", "U"]})");
  expect_failure("inspect p", "can't be the name of a component");
  folder.write("p/model_index.json", "[");
  expect_failure("inspect p", "must be a JSON object");
}

}  // namespace
}  // namespace tonnage::test
