#include "residency/planner.hpp"

#include <gtest/gtest.h>

#include <random>

#include "residency/ledger.hpp"

namespace tonnage::residency {
namespace {

constexpr std::size_t moe_layers = 6;
constexpr std::size_t moe_experts = 16;
constexpr std::size_t expert_bytes = 10;
constexpr std::size_t attention_bytes = 30;
constexpr std::size_t dense_bytes = moe_layers * attention_bytes;

/// A table, and then layers that each have one weight for all tokens, and their experts.
std::vector<Need> mixture_needs() {
  std::vector<Need> needs{{.stored = 5000, .is_table = true}};
  for (std::size_t layer = 0; layer < moe_layers; ++layer) {
    needs.push_back({attention_bytes});
    needs.insert(needs.end(), moe_experts, {expert_bytes, 0, 3 * layer});
  }
  return needs;
}

test::Numbers stored_sizes(const std::vector<Need>& needs) {
  test::Numbers sizes;
  for (const Need& need : needs) {
    sizes.push_back(need.stored);
  }
  return sizes;
}

struct Mixture : test::Ledger<Planner> {
  explicit Mixture(std::size_t budget)
      : test::Ledger<Planner>(stored_sizes(mixture_needs()), budget, mixture_needs()) {}

  /// Returns the number of experts that hadn't been fetched ahead of their layer.
  std::size_t layer(std::size_t number, test::Numbers chosen, bool announces) {
    const std::size_t attention = 1 + number * (1 + moe_experts);
    run({{attention}});
    for (std::size_t& expert : chosen) {
      expert += attention + 1;
    }
    const auto late = std::ranges::count_if(chosen, [&](auto at) { return !present.contains(at); });
    if (announces) {
      schedule.expect(chosen);
      schedule.prefetch();
    }
    for (const std::size_t expert : chosen) {
      run({{expert}});
    }
    return static_cast<std::size_t>(late);
  }

  std::size_t pass(const test::Numbers& chosen, bool announces) {
    std::size_t late = 0;
    for (std::size_t number = 0; number < moe_layers; ++number) {
      late += layer(number, chosen, announces);
    }
    return late;
  }
};

TEST(Planner, FetchesOnlyTheChosenExpertsAndKeepsTheMostRecent) {
  for (const bool announces : {false, true}) {
    Mixture model(dense_bytes + 4 * moe_layers * expert_bytes);
    for (const test::Numbers& chosen : {test::Numbers{1, 5}, {2, 5}, {5, 9}, {2, 7}, {5, 9}}) {
      model.pass(chosen, announces);
    }
    EXPECT_EQ(model.fetched, dense_bytes + 5 * moe_layers * expert_bytes);
    EXPECT_EQ(model.schedule.experts().misses(), 5 * moe_layers);
    EXPECT_EQ(model.schedule.experts().hits(), 5 * moe_layers);
  }
}

TEST(Planner, KeepsWhatEveryTokenNeedsBeforeAnyExpert) {
  Mixture model(dense_bytes + expert_bytes);
  model.pass({0, 1, 2}, true);
  model.fetched = 0;
  model.pass({3, 4, 5}, true);
  EXPECT_EQ(model.fetched, 3 * moe_layers * expert_bytes);
}

TEST(Planner, FetchesALongPromptsExpertsAheadAndOnceEach) {
  const test::Numbers all = test::first(moe_experts);
  for (const bool announces : {false, true}) {
    Mixture model(dense_bytes + 4 * moe_experts * expert_bytes);
    EXPECT_EQ(model.pass(all, announces), moe_experts);
    model.fetched = 0;
    EXPECT_LE(model.pass(all, announces), moe_experts);
    EXPECT_LE(model.fetched, 5 * moe_experts * expert_bytes);

    model.fetched = 0;
    std::size_t late = 0;
    for (std::size_t number = moe_layers; number-- > 0;) {  // A backward pass.
      late += model.layer(number, all, announces);
    }
    EXPECT_LE(late, 2 * moe_experts);
    EXPECT_LE(model.fetched, moe_layers * moe_experts * expert_bytes);

    model.fetched = 0;
    model.pass({3}, announces);  // The tokens after it.
    EXPECT_LE(model.fetched, moe_layers * expert_bytes);
  }
}

TEST(Planner, GivesAnyChoiceItsWeightsWithinAnyBudget) {
  std::mt19937 random(27);  // NOLINT(*-msc32-c,*-msc51-cpp,*-random-generator-seed)
  const std::size_t least = least_budget(mixture_needs());
  ASSERT_EQ(least, attention_bytes + expert_bytes);
  for (int round = 0; round < 200; ++round) {
    Mixture model(least + random() % (round % 2 == 0 ? 60 : 1200));
    for (std::size_t step = 0; step < 30; ++step) {
      test::Numbers chosen = test::first(moe_experts);
      std::ranges::shuffle(chosen, random);
      chosen.resize(random() % 2 == 0 ? moe_experts - random() % 4 : 1 + random() % 4);
      model.layer(random() % 4 == 0 ? random() % moe_layers : step % moe_layers, chosen,
                  random() % 2 == 0);
    }
  }
}

}  // namespace
}  // namespace tonnage::residency
