#include "contract/gpu.hpp"
#include "cuda/twins.cuh"

namespace tonnage::test {

using LocalMemoryKernels = GpuTest;

TEST_F(LocalMemoryKernels, GiveTheRightValues) {
  const auto after = [&](void (*kernel)(int*)) {
    const TypedStorage<int> row({3, 0, 6, 1, 7, 2, 5, 4}, gpu);
    kernel<<<1, 1>>>(row.data());
    EXPECT_EQ(cudaGetLastError(), cudaSuccess);
    return values_of<int>(row);
  };
  for (const auto kernel : {reverse_local, reverse_plain}) {
    EXPECT_THAT(after(kernel), testing::ElementsAre(4, 5, 2, 7, 1, 6, 0, 3));
  }
  for (const auto kernel : {gather_local, gather_plain}) {
    EXPECT_THAT(after(kernel), testing::ElementsAre(1, 3, 5, 0, 4, 6, 2, 7));
  }
  for (const auto kernel : {filter_local, filter_plain}) {
    EXPECT_THAT(after(kernel), testing::ElementsAre(5, 7, 1, 3, 7, 2, 5, 4));
  }
}

}  // namespace tonnage::test
