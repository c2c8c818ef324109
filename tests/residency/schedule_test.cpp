#include "residency/schedule.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <stdexcept>

#include "residency/ledger.hpp"

namespace tonnage::residency {
namespace {

using test::Numbers;
using test::Steps;

struct Ledger : test::Ledger<Schedule> {
  Ledger(const Numbers& sizes, std::size_t budget)
      : test::Ledger<Schedule>(sizes, budget, sizes, test::first(sizes.size())) {}
};

Steps one_by_one(std::size_t begin, std::size_t end, std::size_t passes = 1) {
  Steps steps;
  for (std::size_t at = 0; at < passes * (end - begin); ++at) {
    steps.push_back({begin + at % (end - begin)});
  }
  return steps;
}

TEST(Schedule, KeepsALlamasEmbeddingAndFetchesTheRestOnceAndAhead) {
  Numbers sizes{752 << 20};
  Steps pass{{0}};
  for (std::size_t layer = 0; layer < 28; ++layer) {
    for (const std::size_t weight : {7, 0, 1, 2, 3, 8, 4, 5, 6}) {
      pass.push_back({sizes.size() + weight});
    }
    sizes.insert(sizes.end(),
                 {18 << 20, 6 << 20, 6 << 20, 18 << 20, 48 << 20, 48 << 20, 48 << 20, 6144, 6144});
  }
  pass.push_back({0});  // The head is tied to the embedding.
  Ledger ledger(sizes, 1536 << 20);
  EXPECT_EQ(ledger.run(pass), Numbers{0});
  ledger.run(pass);
  ledger.fetched = 0;
  EXPECT_EQ(ledger.run(pass), Numbers{});
  EXPECT_TRUE(ledger.schedule.stays(0));
  EXPECT_LE(ledger.fetched, std::reduce(sizes.begin(), sizes.end()) - ledger.budget * 8 / 10);
}

TEST(Schedule, KeepsADecoderThatFitsWhileItLoops) {
  Ledger ledger(Numbers(20, 10), 100);
  ledger.run(one_by_one(0, 12));
  ledger.run(one_by_one(12, 20, 5));
  ledger.fetched = 0;
  ledger.run(one_by_one(12, 20, 5));
  EXPECT_EQ(ledger.fetched, 0);
}

TEST(Schedule, DropsNoWeightThatIsStillInUse) {
  Ledger ledger(Numbers(6, 10), 20);
  ledger.run({{0}});
  ledger.in_use = {0};
  ledger.run(one_by_one(1, 6, 3));
  ledger.in_use = {};
  ledger.run(one_by_one(1, 6));
  EXPECT_FALSE(ledger.present.contains(0));
}

TEST(Schedule, ExceedsTheBudgetOnlyWhileTheHeldWeightsDo) {
  Ledger ledger(Numbers(6, 10), 20);
  for (const std::size_t weight : {0, 1, 2}) {
    ledger.schedule.enter(weight);
    ledger.schedule.prefetch();
  }
  EXPECT_EQ(ledger.peak, 30);
  for (const std::size_t weight : {0, 1, 2}) {
    ledger.schedule.leave(weight);
  }
  ledger.peak = 0;
  ledger.run(one_by_one(3, 6));
}

TEST(Schedule, HoldsNoWeightWhoseFetchFailedAndTriesAgain) {
  Ledger ledger(Numbers(6, 10), 30);
  ledger.failing = 3;
  ledger.run(one_by_one(0, 3));
  EXPECT_THROW(ledger.schedule.enter(3), std::runtime_error);
  EXPECT_FALSE(ledger.schedule.is_held(3));
  ledger.failing = SIZE_MAX;
  ledger.run(one_by_one(3, 6));
  EXPECT_EQ(ledger.run(one_by_one(0, 6, 2)), Numbers{});
}

TEST(Schedule, GivesAnyOrderItsWeightsWithinTheBudget) {
  for (unsigned seed = 0; seed < 500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Numbers sizes(1 + random() % 12);
    std::ranges::generate(sizes, [&] { return random() % 8 == 0 ? 0 : random() % 1000; });
    Numbers weights(sizes.size());
    std::iota(weights.begin(), weights.end(), 0);
    Steps pass(random() % 30);
    std::size_t least = 0;
    for (Numbers& step : pass) {
      std::ranges::shuffle(weights, random);
      step = weights;
      step.resize(std::min<std::size_t>(1 + random() % 3, weights.size()));
      std::size_t bytes = 0;
      for (const std::size_t weight : step) {
        bytes += sizes[weight];
      }
      least = std::max(least, bytes);
    }
    Ledger ledger(sizes, least + random() % (1 + std::reduce(sizes.begin(), sizes.end())));
    for (int round = 0; round < 3; ++round) {
      ledger.run(pass);
      ledger.schedule.forget(random() % sizes.size());
    }
  }
}

}  // namespace
}  // namespace tonnage::residency
