#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/reduce.h>
#include <thrust/sequence.h>

#include <tonnage/thrust.hpp>

#include "contract/gpu.hpp"

namespace tonnage::test {

using Thrust = GpuTest;

TEST_F(Thrust, TakesVectorsAndTemporaryMemoryFromAnAllocator) {
  const auto counted = StatisticsAllocator::create(default_allocator(gpu));
  {
    using Vector = thrust::device_vector<int, ThrustAllocator<int>>;
    Vector values(1000, ThrustAllocator<int>(counted));
    thrust::sequence(values.begin(), values.end());
    Vector moved;
    moved = std::move(values);
    EXPECT_EQ(counted->statistics().live_bytes, 4000);
    const Stream stream(gpu);
    const auto policy = thrust::cuda::par(ThrustAllocator<char>(counted, stream))
                            .on(static_cast<cudaStream_t>(stream.handle()));
    EXPECT_EQ(thrust::reduce(policy, moved.begin(), moved.end()), 499'500);
    EXPECT_GE(counted->statistics().allocations, 2);
  }
  EXPECT_EQ(counted->statistics().live_bytes, 0);
  EXPECT_THROW(ThrustAllocator<double>().allocate(SIZE_MAX / 4), ValueError);
}

}  // namespace tonnage::test
