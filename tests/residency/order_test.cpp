#include "residency/order.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "residency/ledger.hpp"

namespace tonnage::residency {
namespace {

using Uses = std::vector<std::size_t>;

Uses upcoming(const Order& order, std::size_t count) {
  Order::Forecast forecast(order);
  Uses uses(count);
  std::ranges::generate(uses, [&] { return forecast.next(); });
  return uses;
}

TEST(OrderOfUses, IsFirstGuessedToBeThatOfDefinition) {
  EXPECT_EQ(upcoming(Order(test::first(4)), 8), Uses({0, 1, 2, 3, 0, 1, 2, 3}));
  EXPECT_EQ(Order(test::first(4)).cycle(), Uses({0, 1, 2, 3}));
  EXPECT_EQ(Order(test::first(1)).cycle(), Uses({0}));
}

TEST(OrderOfUses, IsPredictedOnceItRepeats) {
  for (const Uses& pass : {Uses{0, 3, 1, 2}, Uses{0, 1, 0, 2, 3}, Uses{0, 2}}) {
    Uses twice = pass;
    twice.insert(twice.end(), pass.begin(), pass.end());
    Order order(test::first(4));
    for (const std::size_t weight : twice) {
      order.record(weight);
    }
    EXPECT_EQ(upcoming(order, twice.size()), twice);
    EXPECT_EQ(order.cycle(), pass);
  }
}

}  // namespace
}  // namespace tonnage::residency
