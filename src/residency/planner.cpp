#include "residency/planner.hpp"

#include <algorithm>
#include <map>

namespace tonnage::residency {
namespace {

/// If the other weights leave that much, the experts have at least this fraction of the budget.
constexpr std::size_t experts_share = 8;

struct Totals {
  explicit Totals(std::span<const Need> needs) {
    for (const Need& need : needs) {
      if (!need.is_table) {
        Kind& kind = need.expert_layer ? experts : others;
        kind = {kind.all + need.stored, std::max(kind.largest, need.stored)};
        decoded = std::max(decoded, need.decoded);
      }
    }
  }

  struct Kind {
    std::size_t all = 0;
    std::size_t largest = 0;
  };
  Kind experts;
  Kind others;
  std::size_t decoded = 0;
};

/// The part of `budget` that the schedule gets.
std::size_t scheduled_bytes(std::span<const Need> needs, std::size_t budget) {
  const auto [experts, others, decoded] = Totals(needs);
  const std::size_t first = others.all + experts.largest <= budget ? others.all : others.largest;
  const std::size_t wanted =
      std::min(experts.all, std::max(2 * experts.largest, budget / experts_share));
  return budget - std::min(wanted, budget - first);
}

std::vector<std::size_t> sizes_of(std::span<const Need> needs) {
  std::vector<std::size_t> sizes;
  for (const Need& need : needs) {
    sizes.push_back(need.stored);
  }
  return sizes;
}

std::vector<std::vector<std::size_t>> layers_of(std::span<const Need> needs) {
  std::map<std::size_t, std::vector<std::size_t>> by_number;
  for (std::size_t weight = 0; weight < needs.size(); ++weight) {
    if (const auto& layer = needs[weight].expert_layer) {
      by_number[*layer].push_back(weight);
    }
  }
  std::vector<std::vector<std::size_t>> layers;
  layers.reserve(by_number.size());
  for (auto& [number, weights] : by_number) {
    layers.push_back(std::move(weights));
  }
  return layers;
}

std::vector<std::size_t> first_guess(std::span<const Need> needs) {
  std::vector<std::size_t> order;
  for (std::size_t weight = 0; weight < needs.size(); ++weight) {
    if (!needs[weight].expert_layer && !needs[weight].is_table) {
      order.push_back(weight);
    }
  }
  return order;
}

}  // namespace

std::size_t least_budget(std::span<const Need> needs) {
  const auto [experts, others, decoded] = Totals(needs);
  return experts.largest + others.largest + decoded;
}

Planner::Planner(std::span<const Need> needs, std::size_t budget, Schedule::Memory& memory)
    : memory_(memory),
      sizes_(sizes_of(needs)),
      decoding_room_(Totals(needs).decoded),
      budget_(budget - decoding_room_),
      experts_(sizes_, layers_of(needs), memory),
      schedule_(sizes_, scheduled_bytes(needs, budget_), *this, first_guess(needs)) {}

void Planner::set_decoded(std::size_t bytes) {
  excess_ = std::max(bytes, decoding_room_) - decoding_room_;
  schedule_.set_aside(excess_);
}

void Planner::leave_room_for(std::size_t bytes) {
  experts_.set_room(budget_ - std::min(budget_, excess_ + schedule_.present_bytes() + bytes));
}

void Planner::enter(std::size_t weight) {
  leave_room_for(0);
  experts_.has(weight) ? experts_.enter(weight) : schedule_.enter(weight);
}

void Planner::leave(std::size_t weight) {
  experts_.has(weight) ? experts_.leave(weight) : schedule_.leave(weight);
}

// The experts come first, as the computing waits for those that were just chosen.
void Planner::prefetch() {
  leave_room_for(0);
  experts_.prefetch();
  schedule_.prefetch();
}

void Planner::forget(std::size_t weight) {
  experts_.has(weight) ? experts_.forget(weight) : schedule_.forget(weight);
}

bool Planner::is_held(std::size_t weight) const {
  return experts_.has(weight) ? experts_.is_held(weight) : schedule_.is_held(weight);
}

void Planner::fetch(std::size_t weight) {
  leave_room_for(sizes_[weight]);
  memory_.fetch(weight);
}

}  // namespace tonnage::residency
