#include "cli/command.hpp"

namespace tonnage::test {
namespace {

using testing::HasSubstr;
using Replay = CommandTest;

constexpr std::size_t gib = std::size_t{1} << 30;

/// Leaves a hole of 20 GiB, and then asks for 30.
const std::string with_a_hole =
    fmt::format("op,id,bytes\na,0,{0}\na,1,{1}\nf,0,{0}\na,2,{2}\n", 20 * gib, gib, 30 * gib);

TEST_F(Replay, RunsATraceLargerThanTheMachine) {
  folder.write("trace", with_a_hole);
  const Json report = json("replay trace");
  EXPECT_EQ(report["peak_live"], 31 * gib);
  EXPECT_EQ(report["peak_reserved"], 51 * gib);
}

TEST_F(Replay, UnderALimitMovesPagesOrNamesTheLine) {
  folder.write("trace", with_a_hole);
  EXPECT_EQ(json(fmt::format("replay trace --limit {}", 31 * gib))["peak_reserved"], 31 * gib);
  expect_failure(fmt::format("replay trace --limit {}", 31 * gib - 1),
                 "trace: line 5: cpu: can't allocate 30.0 GiB");
  EXPECT_EQ(json("replay trace --limit 31GiB")["peak_reserved"], 31 * gib);
  expect_failure("replay trace --limit 31GB", "can't allocate 30.0 GiB");
  for (const char* const size : {"-1", "-1GB", "1.5GB", "040GiB", "GB"}) {
    expect_failure(fmt::format("replay trace --limit={}", size),
                   fmt::format("--limit: \"{}\" must be a whole number", size));
  }
}

TEST_F(Replay, DrawsLiveAndReservedMemory) {
  folder.write("trace", with_a_hole);
  EXPECT_EQ(run("replay trace --plot plot.svg").status, 0);
  EXPECT_THAT(read_file(folder.path() / "plot.svg"),
              testing::AllOf(testing::StartsWith("<svg"), HasSubstr("live, peak 31.0 GiB"),
                             HasSubstr("reserved, peak 51.0 GiB")));
  expect_failure("replay trace --plot ./trace", "would replace the trace");
  expect_failure("replay trace --plot gone/plot.svg", "No such file");
  folder.write("empty", "op,id,bytes\n");
  EXPECT_EQ(json("replay empty --plot plot.svg")["peak_reserved"], 0);
}

TEST_F(Replay, ReadsATraceAsSpreadsheetsSaveIt) {
  for (const char* text : {"\xEF\xBB\xBFop,id,bytes\r\na,0,100\r\n\r\n,,\r\na,1,0\r\nf,0,\r\na,0,7",
                           "\"Bytes\";\"note\";\"OP\";\"id\"\n 100 ;;\"a\";x\n"}) {
    folder.write("trace", text);
    EXPECT_EQ(json("replay trace")["peak_live"], 100);
  }
}

TEST_F(Replay, NamesTheLineOfAMistake) {
  const std::string header = "op,id,bytes\n";
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "line 1: the header op,id,bytes is missing"},
           {"\x1f\x8b\x08\n", "not compressed"},
           {std::string(5000, 'x'), "line 1: longer than"},
           {header + "x,0,1", "line 2: op is \"x\""},
           {"op,id,bytes\ra,0,1\r", "CR alone"},
           {header + "a,0,1,024", "line 2: 4 values"},
           {header + "a,0,1.5E+08", "line 2: bytes is \"1.5E+08\""},
           {header + "a,0,18446744073709551615", "overflows"},
           {header + "a,0,1\na,0,1", "line 3: block \"0\" is allocated already"},
           {header + "a,0,1\nf,0,2", "line 3: block \"0\" is freed with 2 bytes"},
           {header + "f,0,1", "line 2: block \"0\" is freed, but not allocated"}}) {
    folder.write("trace", text);
    expect_failure("replay trace", cause);
  }
  expect_failure("replay .", "Is a directory");
}

}  // namespace
}  // namespace tonnage::test
