#include "cli/command.hpp"

#include <pty.h>

#include <csignal>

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

TEST_F(Command, InspectEscapesUnicodeControlsAndNamesOpaqueDtypes) {
  folder.write("f4",
               safetensors_of({{std::string("a\xE2\x80") + "\xAE€", "F4", {2}, random_bytes(1)}}));
  EXPECT_THAT(run("inspect f4").out,
              testing::ContainsRegex(R"(1 tensor, .*a\\u202e€ +F4 +1 B +\[2\])"));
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

TEST_F(Command, ConvertWritesAFileOrShardsAndNamesOverflows) {
  save(folder.path() / "in",
       {{"big\n", Array(TypedStorage<float>({1, 1e6}), {2})},
        {"small", Array(TypedStorage<float>({2}), {1})}},
       {.metadata = {{"format", "pt"}}});
  EXPECT_THAT(
      run("convert in one --dtype float16").err,
      testing::MatchesRegex("tonnage: note: tensor \"big.x0a\" overflowed float16[^\n]*\n"));
  EXPECT_THAT(values_of<float>(load(folder.path() / "one").at("big\n")),
              testing::ElementsAre(1, INFINITY));
  const Json report = json("convert in parts --dtype float16 --keep 'b*' --shard-size 8B");
  EXPECT_EQ(report["files"].size(), 3);
  EXPECT_EQ(report["file"], "parts/model.safetensors.index.json");
  EXPECT_EQ(report["overflowed"], Json::array());
  EXPECT_EQ(json("inspect parts")["metadata"], (Json{{"format", "pt"}}));
  EXPECT_EQ(json("load parts")["bytes"], 10);
  const std::string source = read_file(folder.path() / "in");
  expect_failure("convert in in --dtype float16",
                 R"(overflowed in "big\x0a", so the source was not replaced)");
  expect_failure("convert in in --dtype bfloat16 --keep typo", "matches no tensor");
  EXPECT_EQ(read_file(folder.path() / "in"), source);
  EXPECT_EQ(json("convert in in --dtype float16 --force")["overflowed"].size(), 1);
  expect_failure("convert in x --shard-size -1", "--shard-size");
  expect_failure("convert in x.npy", "x.npy: a .npy file holds one array");
}

TEST_F(Command, OnATerminalThereIsABarAndCtrlCLeavesNoFile) {
  constexpr std::size_t size = std::size_t{1} << 30;
  const std::string header = safetensors_with_header(fmt::format(
      R"({{"w":{{"dtype":"F64","shape":[{}],"data_offsets":[0,{}]}}}})", size / 8, size));
  std::filesystem::resize_file(folder.write("huge", header), header.size() + size);
  // Returns the status, and what the terminal showed. The keys are typed once it shows anything.
  const auto on_terminal = [&](const std::string& arguments, std::string_view keys) {
    const std::string line =
        fmt::format("cd '{}' && exec '{}' {}", folder.path().string(), TONNAGE_COMMAND, arguments);
    int terminal = -1;
    const pid_t child = forkpty(&terminal, nullptr, nullptr, nullptr);
    if (child == 0) {
      std::signal(SIGINT, SIG_DFL);
      _exit(execl("/bin/sh", "sh", "-c", line.c_str(), nullptr));
    }
    std::string shown;
    for (char next = 0; read(terminal, &next, 1) == 1; shown += next) {
      EXPECT_TRUE(!shown.empty() || write(terminal, keys.data(), keys.size()) >= 0);
    }
    int status = 0;
    EXPECT_TRUE(waitpid(child, &status, 0) == child && close(terminal) == 0);
    return std::pair{status, shown};
  };
  EXPECT_THAT(on_terminal("load model", ""), testing::Pair(0, HasSubstr("100% [####")));
  EXPECT_THAT(on_terminal("convert huge new/ --dtype float16", "\x03"),
              testing::Pair(SIGINT, HasSubstr("cancelled")));
  EXPECT_THAT(folder.entries(), testing::ElementsAre("huge", "model"));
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
