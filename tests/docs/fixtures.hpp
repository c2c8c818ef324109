// What the manual's examples take for granted: these names, and a model in the current folder.
#pragma once

#include <gtest/gtest.h>
#include <tonnage/tonnage.h>

#include <atomic>
#include <cassert>
#include <filesystem>
#include <tonnage/tonnage.hpp>
#include <vector>

#include "support/files.hpp"

using namespace tonnage;

class CppExamples : public testing::Test {
 protected:
  void SetUp() override {
    std::filesystem::current_path(folder_.path());
    const Array matrix({64, 64}, DType::float32);
    matrix.storage().fill(0.5);
    save("model.safetensors", {{"q", matrix}, {"k", matrix}, {"v", matrix}, {"out", matrix}});
  }

  void TearDown() override { std::filesystem::current_path(home_); }

 private:
  std::filesystem::path home_ = std::filesystem::current_path();
  test::TemporaryFolder folder_;
};

/// C has no exception to end a test with.
class CExamples : public CppExamples {
 protected:
  void TearDown() override {
    EXPECT_STREQ(tn_last_error(), "");
    CppExamples::TearDown();
  }
};
