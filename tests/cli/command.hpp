#pragma once

#include <fmt/format.h>
#include <sys/wait.h>

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "support/files.hpp"
#include "support/storages.hpp"

namespace tonnage::test {

using Json = nlohmann::json;

/// Runs the command in a folder of its own.
class CommandTest : public testing::Test {
 protected:
  struct Result {
    int status;
    std::string out;
    std::string err;
  };

  Result run(const std::string& arguments) const {
    const std::string line = fmt::format("cd '{}' && '{}' >out 2>err {}", folder.path().string(),
                                         TONNAGE_COMMAND, arguments);
    const int status = std::system(line.c_str());  // NOLINT(*-mt-unsafe,*-command-processor)
    return {WEXITSTATUS(status), read_file(folder.path() / "out"),
            read_file(folder.path() / "err")};
  }

  Json json(const std::string& arguments) const {
    const Result result = run(arguments + " --json");
    EXPECT_EQ(result.status, 0) << result.err;
    return Json::parse(result.out);
  }

  void expect_failure(const std::string& arguments, const std::string& cause) const {
    const Result result = run(arguments);
    EXPECT_EQ(result.status, 1) << arguments;
    EXPECT_EQ(result.out, "");
    EXPECT_THAT(result.err, testing::MatchesRegex("tonnage: [^\n]*\n"));
    EXPECT_THAT(result.err, testing::HasSubstr(cause));
  }

  TemporaryFolder folder;
};

}  // namespace tonnage::test
