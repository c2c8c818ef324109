#include "residency/planner.hpp"

#include <algorithm>

namespace tonnage::residency {
namespace {

/// If the other weights leave that much, the experts have at least this fraction of the budget.
constexpr std::size_t experts_share = 8;

}  // namespace

/// The weights, sorted into their kinds.
struct Survey {
  struct Kind {
    std::size_t all = 0;
    std::size_t largest = 0;
  };

  explicit Survey(std::span<const Need> needs) {
    for (std::size_t weight = 0; weight < needs.size(); ++weight) {
      const Need& need = needs[weight];
      sizes.push_back(need.stored);
      if (!need.is_table) {
        (need.expert_layer ? layers[*need.expert_layer] : first_guess).push_back(weight);
        Kind& kind = need.expert_layer ? experts : others;
        kind = {kind.all + need.stored, std::max(kind.largest, need.stored)};
        decoded = std::max(decoded, need.decoded);
      }
    }
  }

  /// The part of `budget` that the schedule gets.
  std::size_t scheduled_bytes(std::size_t budget) const {
    const std::size_t first = others.all + experts.largest <= budget ? others.all : others.largest;
    const std::size_t wanted =
        std::min(experts.all, std::max(2 * experts.largest, budget / experts_share));
    return budget - std::min(wanted, budget - first);
  }

  std::vector<std::size_t> sizes;
  ExpertCache::Layers layers;
  std::vector<std::size_t> first_guess;
  Kind experts;
  Kind others;
  std::size_t decoded = 0;
};

std::size_t least_budget(std::span<const Need> needs) {
  const Survey weights(needs);
  return weights.experts.largest + weights.others.largest + weights.decoded;
}

Planner::Planner(std::span<const Need> needs, std::size_t budget, Schedule::Memory& memory)
    : Planner(Survey(needs), budget, memory) {}

Planner::Planner(const Survey& weights, std::size_t budget, Schedule::Memory& memory)
    : memory_(memory),
      sizes_(weights.sizes),
      decoding_room_(weights.decoded),
      budget_(budget - decoding_room_),
      experts_(sizes_, weights.layers, memory),
      schedule_(sizes_, weights.scheduled_bytes(budget_), *this, weights.first_guess) {}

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
