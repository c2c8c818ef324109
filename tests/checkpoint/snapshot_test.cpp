#include "checkpoint/snapshot.hpp"

#include <gmock/gmock.h>

namespace tonnage::checkpoint {
namespace {

using testing::ElementsAre;

TEST(SnapshotPlan, TakesTheGpuThenTheHostAndServesTheCallFirst) {
  const std::vector<SnapshotSource> sources{{1024, Device::cuda(0), Lifetime::lent},
                                            {1024, Device::cuda(0), Lifetime::of_the_call},
                                            {1024, Device::cuda(1), Lifetime::of_the_call},
                                            {1024, Device::cpu(), Lifetime::of_the_job}};
  constexpr auto none = CopyPlace::none;
  constexpr auto gpu = CopyPlace::gpu;
  constexpr auto host = CopyPlace::host;
  EXPECT_THAT(plan_snapshot(sources, {.host = 9999, .gpus = {{0, 2048}}}),
              ElementsAre(gpu, gpu, host, none));
  EXPECT_THAT(plan_snapshot(sources, {.host = 2048, .gpus = {{0, 2047}}}),
              ElementsAre(host, gpu, host, none));
  EXPECT_THAT(plan_snapshot(sources, {.host = 2047}), ElementsAre(none, host, none, none));
  EXPECT_THAT(plan_snapshot(sources, {.in_all = 1024, .host = 9999, .gpus = {{0, 9999}}}),
              ElementsAre(none, gpu, none, none));
  EXPECT_THAT(plan_snapshot(sources, {.host = 9999, .gpus = {{0, 1024}}, .prefers_file = true}),
              ElementsAre(host, gpu, none, none));
}

}  // namespace
}  // namespace tonnage::checkpoint
