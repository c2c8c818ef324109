#include "residency/residents.hpp"

#include <gmock/gmock.h>

#include <algorithm>

namespace tonnage::residency {
namespace {

TEST(Residents, AreSpreadEvenlyAndLeaveRoomToFetchAhead) {
  std::vector<Use> pass;
  for (std::size_t weight = 0; weight < 60; ++weight) {
    pass.push_back({weight});
  }
  const std::vector<bool> stays = choose_residents(std::vector<std::size_t>(60, 100), pass, 2300);
  EXPECT_EQ(std::count(stays.begin(), stays.end(), true), 20);
  for (std::size_t weight = 3; weight < 60; ++weight) {
    EXPECT_EQ(stays[weight], stays[weight - 3]) << weight;
  }
}

TEST(Residents, AreAllTheWeightsIfThoseFit) {
  const std::vector<std::size_t> sizes{5, 6, 7};
  const std::vector<std::size_t> beside{1};
  const std::vector<Use> pass{{0}, {1}, {2, beside}};
  EXPECT_EQ(choose_residents(sizes, pass, 18), std::vector(3, true));
  EXPECT_NE(choose_residents(sizes, pass, 17), std::vector(3, true));
}

}  // namespace
}  // namespace tonnage::residency
