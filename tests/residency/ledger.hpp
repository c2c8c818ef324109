// Stands in for the device's memory, and checks what a schedule does with it.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <stdexcept>
#include <tonnage/interop/cleanup.hpp>

#include "residency/schedule.hpp"

namespace tonnage::residency::test {

using Numbers = std::vector<std::size_t>;
/// Each step holds its weights together, as a module does.
using Steps = std::vector<Numbers>;

inline Numbers first(std::size_t count) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), std::size_t{0});
  return numbers;
}

/// A Schedule or a Planner, and the memory that it has asked for.
template <class Decider>
struct Ledger : Schedule::Memory {
  template <class Weights, class... More>
  Ledger(Numbers sizes, std::size_t budget, const Weights& weights, const More&... more)
      : sizes(std::move(sizes)), budget(budget), schedule(weights, budget, *this, more...) {}

  void fetch(std::size_t weight) override {
    if (failing == weight) {
      throw std::runtime_error("no fetch");
    }
    EXPECT_TRUE(present.insert(weight).second);
    bytes += sizes[weight];
    fetched += sizes[weight];
    peak = std::max(peak, bytes);
  }
  void drop(std::size_t weight) override {
    EXPECT_FALSE(in_use.contains(weight) || schedule.is_held(weight));
    EXPECT_EQ(present.erase(weight), 1);
    bytes -= sizes[weight];
  }
  bool is_in_use(std::size_t weight) const override { return in_use.contains(weight); }

  /// Returns the weights that hadn't been fetched ahead.
  Numbers run(const Steps& steps) {
    Numbers late;
    for (const Numbers& step : steps) {
      for (const std::size_t weight : step) {
        if (!present.contains(weight)) {
          late.push_back(weight);
        }
        schedule.enter(weight);
        detail::attempt([&] { schedule.prefetch(); });
        EXPECT_TRUE(present.contains(weight));
      }
      for (const std::size_t weight : step) {
        schedule.leave(weight);
        detail::attempt([&] { schedule.prefetch(); });
      }
    }
    EXPECT_EQ(schedule.present_bytes(), bytes);
    EXPECT_LE(peak, budget);
    return late;
  }

  Numbers sizes;
  std::size_t budget;
  std::set<std::size_t> present;
  std::set<std::size_t> in_use;
  std::size_t failing = SIZE_MAX;
  std::size_t bytes = 0;
  std::size_t fetched = 0;
  std::size_t peak = 0;
  Decider schedule;
};

}  // namespace tonnage::residency::test
