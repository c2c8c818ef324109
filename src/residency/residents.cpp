#include "residency/residents.hpp"

#include <algorithm>
#include <cstdint>
#include <tuple>

namespace tonnage::residency {
namespace {

/// The window holds this many of the largest uses: one runs, one arrives, and one is queued.
constexpr std::size_t window_uses = 3;
/// It is at least this fraction of the budget, so that the link works on during a long step such as
/// attention.
constexpr std::size_t window_share = 8;
/// A weight of this fraction of the window costs a copy's latency, and hardly any room.
constexpr std::size_t small_share = 256;

struct Choice {
  /// How many of the largest uses fit in the window, up to `window_uses`.
  double depth = -1;
  /// The bytes in a pass that needn't cross the link.
  std::size_t saved = 0;
  std::vector<bool> stays{};
};

class Chooser {
 public:
  Chooser(std::span<const std::size_t> sizes, std::span<const Use> pass, std::size_t budget)
      : sizes_(sizes), pass_(pass), budget_(budget), uses_(sizes.size()) {
    for (const Use& use : pass) {
      if (uses_[use.weight]++ == 0) {
        used_.push_back(use.weight);
      }
    }
    by_worth_ = used_;
    std::ranges::sort(by_worth_, {}, [&](std::size_t weight) {
      return std::tuple(SIZE_MAX - uses_[weight], sizes[weight], weight);
    });
  }

  std::vector<bool> choose() const {
    if (const std::vector<bool> all = larger_than(0); bytes_of(all, true) <= budget_) {
      return all;
    }
    // Room to fetch ahead counts first, and then the bytes that stay off the link.
    Choice best;
    for (std::size_t limit = largest_up_to(SIZE_MAX); limit != 0;
         limit = largest_up_to(limit / 2)) {
      Choice choice = fill(larger_than(limit));
      if (std::tie(choice.depth, choice.saved) > std::tie(best.depth, best.saved)) {
        best = std::move(choice);
      }
    }
    return best.stays;
  }

 private:
  std::vector<bool> larger_than(std::size_t limit) const {
    std::vector<bool> chosen(sizes_.size());
    for (const std::size_t weight : used_) {
      chosen[weight] = sizes_[weight] > limit;
    }
    return chosen;
  }

  std::size_t largest_up_to(std::size_t limit) const {
    std::size_t largest = 0;
    for (const std::size_t weight : used_) {
      largest = std::max(largest, sizes_[weight] <= limit ? sizes_[weight] : 0);
    }
    return largest;
  }

  std::size_t bytes_of(const std::vector<bool>& stays, bool staying) const {
    std::size_t bytes = 0;
    for (const std::size_t weight : used_) {
      bytes += stays[weight] == staying ? sizes_[weight] : 0;
    }
    return bytes;
  }

  std::size_t largest_use(const std::vector<bool>& stays) const {
    std::size_t largest = 1;
    for (const Use& use : pass_) {
      std::size_t bytes = stays[use.weight] ? 0 : sizes_[use.weight];
      for (const std::size_t other : use.beside) {
        bytes += stays[other] ? 0 : sizes_[other];
      }
      largest = std::max(largest, bytes);
    }
    return largest;
  }

  /// Adds residents to the given ones, as far as a window leaves room.
  Choice fill(std::vector<bool> stays) const {
    const std::size_t given = bytes_of(stays, true);
    if (given > budget_) {
      return {};
    }
    const std::size_t largest = largest_use(stays);
    const std::size_t window = std::max(window_uses * largest, budget_ / window_share);
    const double depth = static_cast<double>(budget_ - given) / static_cast<double>(largest);
    std::size_t room = budget_ - given - std::min(budget_ - given, window);
    for (const std::size_t weight : by_worth_) {
      const bool is_worth_more = uses_[weight] > 1 || sizes_[weight] <= window / small_share;
      if (!stays[weight] && is_worth_more && sizes_[weight] <= room) {
        stays[weight] = true;
        room -= sizes_[weight];
      }
    }
    spread(stays, room);
    Choice choice{std::min<double>(depth, window_uses)};
    for (const std::size_t weight : used_) {
      choice.saved += stays[weight] ? sizes_[weight] * uses_[weight] : 0;
    }
    choice.stays = std::move(stays);
    return choice;
  }

  /// Takes the same share of each stretch of the pass, so that the link is evenly busy.
  void spread(std::vector<bool>& stays, std::size_t room) const {
    __extension__ using Wide = unsigned __int128;
    const Wide total = bytes_of(stays, false);
    Wide credit = 0;
    for (const std::size_t weight : used_) {
      if (const Wide size = sizes_[weight]; !stays[weight]) {
        credit += size * room;
        stays[weight] = credit >= size * total;
        credit -= stays[weight] ? size * total : 0;
      }
    }
  }

  std::span<const std::size_t> sizes_;
  std::span<const Use> pass_;
  std::size_t budget_;
  std::vector<std::size_t> uses_;
  /// The weights of the pass, in the order of their first uses, and by their worth as residents.
  std::vector<std::size_t> used_;
  std::vector<std::size_t> by_worth_;
};

}  // namespace

std::vector<bool> choose_residents(std::span<const std::size_t> sizes, std::span<const Use> pass,
                                   std::size_t budget) {
  return Chooser(sizes, pass, budget).choose();
}

}  // namespace tonnage::residency
