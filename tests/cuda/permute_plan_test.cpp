// The choices that decide only the kernel's speed. tests/contract checks its results.
#include "cuda/permute_plan.hpp"

#include <gtest/gtest.h>

namespace tonnage::cuda {
namespace {

constexpr std::int64_t any_row = 0;

/// The axes' strides are in bytes.
PermutePlan plan_of(std::initializer_list<detail::MoveAxis> axes, DType dtype,
                    const std::int64_t* rows = nullptr) {
  detail::Move move{{.dtype = dtype}, {.rows = rows, .dtype = dtype}, {}};
  for (const detail::MoveAxis& axis : axes) {
    move.axes.push_back(axis);
  }
  return plan_permute(move);
}

TEST(PermutePlan, GivesEachThreadOneStrandOfATransposeInEachStep) {
  const PermutePlan plan = plan_of({{1024, 4096, 4}, {1024, 4, 4096}}, DType::float32);
  EXPECT_TRUE(plan.turns);
  EXPECT_EQ(plan.turn.count, tile_threads);
  for (const TileSide& side : {plan.src, plan.dst}) {
    EXPECT_EQ(side.word_bytes, 16);
    EXPECT_EQ(side.words.count, tile_threads);
  }
}

TEST(PermutePlan, DoesNotTurnAGatherOfRowsOfAnyLength) {
  for (const std::ptrdiff_t bytes : {16, 512, 8192, 10240, 65536}) {
    const auto length = static_cast<std::size_t>(bytes);
    EXPECT_FALSE(plan_of({{999, bytes, bytes}, {length, 1, 1}}, DType::uint8, &any_row).turns)
        << bytes;
  }
}

TEST(PermutePlan, KeepsAWarpOnNeighboursThatHaveGapsBetweenThem) {
  for (const std::int64_t* rows : {&any_row, static_cast<const std::int64_t*>(nullptr)}) {
    const PermutePlan plan = plan_of({{9999, 64, 256}, {64, 1, 2}}, DType::uint8, rows);
    EXPECT_EQ(plan.src.words.levels[0].length, 1);
    EXPECT_GE(plan.src.words.levels[1].starts.value, 32);
  }
}

}  // namespace
}  // namespace tonnage::cuda
