#include "cli/command.hpp"

namespace tonnage::test {
namespace {

using testing::HasSubstr;

class Command : public CommandTest {
 protected:
  Command() {
    folder.write("model", safetensors_of({{"w\x1b[2J", "F32", {2, 3}, random_bytes(24)},
                                          {"scale", "F32", {}, random_bytes(4)},
                                          {"ids", "I64", {1}, random_bytes(8)}}));
  }
};

TEST_F(Command, InfoGivesTheMachine) {
  const Json info = json("info");
  EXPECT_GE(info["threads"], 1);
  EXPECT_EQ(info["gpus"].size(), cuda_device_count());
  EXPECT_THAT(run("info").out, HasSubstr(info["simd"].get<std::string>()));
}

TEST_F(Command, InspectListsTensorsAndEscapesTheirNames) {
  const Json first = json("inspect model")["tensors"][0];
  EXPECT_EQ(first,
            (Json{{"name", "w\x1b[2J"}, {"dtype", "float32"}, {"shape", {2, 3}}, {"bytes", 24}}));
  EXPECT_THAT(run("inspect model").out,
              testing::ContainsRegex(R"(w\\x1b\[2J +float32 +24 B +\[2, 3\])"));
}

TEST_F(Command, LoadReportsWhatItDid) {
  const Json report = json("load --keep 'sc*' model --dtype bfloat16");
  EXPECT_EQ(report["tensors"], 3);
  EXPECT_EQ(report["converted"], 1);
  EXPECT_EQ(report["bytes_read"], 36);
  EXPECT_EQ(report["bytes"], 24);
  EXPECT_THAT(run("load model").out, HasSubstr("3 tensors, 36 B on cpu"));
}

TEST_F(Command, LoadPointsToKeepWhenItNarrowsAnFp8Model) {
  folder.write("fp8", safetensors_of({{"w", "F8_E4M3", {1}, random_bytes(1)},
                                      {"scale", "F32", {}, random_bytes(4)}}));
  EXPECT_THAT(run("load fp8 --dtype bfloat16").err, HasSubstr("--keep"));
  EXPECT_EQ(run("load fp8").err, "");
  EXPECT_THAT(run("--json load fp8 --keep scales").err, HasSubstr("matches no tensor"));
}

TEST_F(Command, BenchGivesEachRowBesideItsCeiling) {
  const Json rows = json("bench --mib 1")["rows"];
  ASSERT_GE(rows.size(), 5);
  EXPECT_EQ(rows.back()["ceiling"], "host");
}

TEST_F(Command, AFailureIsOneLineThatNamesTheCause) {
  folder.write("short", read_file(folder.path() / "model").substr(0, 20));
  expect_failure("", "no verb");
  expect_failure("lode model", "unknown verb \"lode\"");
  expect_failure("load", "FILE");
  expect_failure("load gone --json", "gone: No such file");
  expect_failure("inspect short", "is the download complete?");
  expect_failure("load model --dtype float17", "unknown dtype \"float17\"");
  expect_failure("load model --dtype int8", "int8");
  expect_failure("load model --device tpu", "unknown device \"tpu\"");
  expect_failure("load model --device cuda:99", "cuda");
  expect_failure("info >/dev/full", "No space left");
}

}  // namespace
}  // namespace tonnage::test
