#undef NDEBUG  // For the bounds checks.
#include <gmock/gmock.h>

#include <algorithm>
#include <memory>
#include <ranges>
#include <string>
#include <tonnage/local_memory.hpp>

template struct tonnage::LocalMemory<int, 4>;
template struct tonnage::LocalMemory<std::string, 0>;

namespace tonnage {
namespace {

using Four = LocalMemory<int, 4>;

static_assert(std::is_trivially_copyable_v<Four> && std::ranges::contiguous_range<Four>);
static_assert(!std::is_trivially_copyable_v<LocalMemory<std::string, 1>>);
static_assert(sizeof(Four) == 20 && sizeof(Four::size_type) == 4 && sizeof(Four::index_type) == 4);

constexpr Four sorted = [] {
  Four values(0);
  for (const int value : {3, 1, 2, 0}) {
    values.push_back(value);
  }
  values.pop_back();
  std::sort(values.begin(), values.end());
  return values;
}();
static_assert(sorted.size() == 3 && sorted.front() == 1 && sorted[1] == 2 && sorted.back() == 3);

TEST(LocalMemory, StartsFullAndKeepsItsElementsThroughResizes) {
  Four values;
  EXPECT_EQ(values.storage_size, 4);
  EXPECT_EQ(values.data(), &values.storage[0]);
  std::fill(values.begin(), values.end(), 7);
  values.clear();
  EXPECT_TRUE(values.empty());
  values.push_back(1);
  values.resize(3);
  EXPECT_THAT(values, testing::ElementsAre(1, 7, 7));
}

TEST(LocalMemory, HoldsElementsThatOnlyMove) {
  LocalMemory<std::unique_ptr<int>, 2> owners(0);
  owners.push_back(std::make_unique<int>(5));
  const auto moved = std::move(owners);
  EXPECT_EQ(*moved.back(), 5);
}

TEST(LocalMemory, ChecksItsBoundsInDebugBuilds) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(Four(2)[2] = 0, "out of range");
  EXPECT_DEATH(Four().push_back(0), "exceeds the capacity");
  EXPECT_DEATH(Four().resize(5), "exceeds the capacity");
  EXPECT_DEATH(Four(0).pop_back(), "empty");
}

}  // namespace
}  // namespace tonnage
