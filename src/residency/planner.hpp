// Shares one budget among the weights that every pass uses, the experts, and decoded numbers.
//
// Decoded numbers come first, as a use can't do without them. The schedule comes next, apart from a
// little room that is kept for the experts, and the experts' cache has all that the schedule leaves
// unused.
#pragma once

#include <optional>

#include "residency/expert_cache.hpp"
#include "residency/schedule.hpp"

namespace tonnage::residency {

/// What the planner knows of a weight.
struct Need {
  /// The bytes of its stored form, and of its numbers if those have to be decoded.
  std::size_t stored;
  std::size_t decoded = 0;
  /// As in Weight.
  std::optional<std::size_t> expert_layer{};
  bool is_table = false;
};

/// The least budget with which each weight can be used, one at a time. Tables need no room.
std::size_t least_budget(std::span<const Need> needs);

struct Survey;

class Planner final : private Schedule::Memory {
 public:
  /// The budget is at least `least_budget`. `memory` must outlive the planner.
  Planner(std::span<const Need> needs, std::size_t budget, Schedule::Memory& memory);

  /// Tells it the bytes that decoded numbers take now.
  void set_decoded(std::size_t bytes);
  void expect(std::span<const std::size_t> chosen) { experts_.expect(chosen); }

  // These are as in Schedule.
  void enter(std::size_t weight);
  void leave(std::size_t weight);
  void prefetch();
  void forget(std::size_t weight);
  bool is_held(std::size_t weight) const;
  bool stays(std::size_t weight) const { return schedule_.stays(weight); }
  bool is_scheduled(std::size_t weight) const { return schedule_.is_present(weight); }
  std::size_t present_bytes() const { return schedule_.present_bytes() + experts_.present_bytes(); }

  const ExpertCache& experts() const { return experts_; }

 private:
  Planner(const Survey& weights, std::size_t budget, Schedule::Memory& memory);

  // The schedule's own fetches pass through here, and first take their room from the experts.
  void fetch(std::size_t weight) override;
  void drop(std::size_t weight) override { memory_.drop(weight); }
  bool is_in_use(std::size_t weight) const override { return memory_.is_in_use(weight); }

  void leave_room_for(std::size_t bytes);

  Schedule::Memory& memory_;
  std::vector<std::size_t> sizes_;
  /// The room that is always kept for decoded numbers, and the budget without that.
  std::size_t decoding_room_;
  std::size_t budget_;
  /// What decoded numbers take beyond their room.
  std::size_t excess_ = 0;
  ExpertCache experts_;
  Schedule schedule_;
};

}  // namespace tonnage::residency
