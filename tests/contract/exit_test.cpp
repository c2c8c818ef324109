#include <cstdlib>

#include "contract/gpu.hpp"

namespace tonnage::test {
namespace {

using Exit = GpuTest;

/// Made before any of the library's state or CUDA's, and so destroyed after it.
std::vector<Storage> global_storages;

TEST_F(Exit, IsCleanWithGlobalStoragesAndQueuedWork) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto leave = [&] {
    const Stream stream(gpu);
    global_storages = {Storage(16 * mib, DType::float32).to(gpu),
                       Storage(16 * mib, DType::float16, pinned)};
    slow_work(stream);
    copy(global_storages[1], global_storages[0], stream);
    std::exit(0);  // NOLINT(*-mt-unsafe)
  };
  EXPECT_EXIT(leave(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace tonnage::test
