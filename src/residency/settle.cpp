#include "residency/settle.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/interop/process.hpp>
#include <tonnage/interop/residency_access.hpp>
#include <tonnage/interop/text.hpp>

#include "memory/host_budget.hpp"

namespace tonnage {
namespace {

/// A smaller weight gains less on the link than its decoding costs.
constexpr std::size_t least_compressed_bytes = 8 * detail::kib;
/// A larger fraction of the budget would leave too little room to fetch ahead.
constexpr std::size_t decoding_share = 3;
/// The device's memory that compressing may take, if the budget has that much.
constexpr std::size_t compressing_bytes = 256 * detail::mib;

}  // namespace

bool detail::is_worth_compressing(std::size_t bytes, std::size_t budget, std::size_t least_budget) {
  return bytes >= least_compressed_bytes && bytes <= budget / decoding_share &&
         least_budget + bytes <= budget;
}

namespace residency {
namespace {

void check_budget(std::span<const Home> homes, std::size_t budget, std::size_t least) {
  if (budget < least) {
    const Home& largest = *std::ranges::max_element(homes, {}, [](const Home& home) {
      return home.is_table ? 0 : home.need().stored + home.need().decoded;
    });
    throw ValueError(fmt::format(
        "a budget of {} bytes is too small: weight {} needs {}{}; the least budget that works is "
        "{}",
        budget, detail::quote(largest.name), largest.need().stored,
        largest.packing ? fmt::format(", and decoding {}", largest.need().decoded) : "", least));
  }
}

/// The homes in files, in the order in which they gain from pinned memory: first those that every
/// pass fetches, then experts, and last residents and tables.
std::vector<Home*> by_gain(std::span<Home> homes, const Planner& planner) {
  std::vector<Home*> ranked;
  for (const int rank : {0, 1, 2}) {
    for (std::size_t weight = 0; weight < homes.size(); ++weight) {
      Home& home = homes[weight];
      const int own = planner.stays(weight) || home.is_table ? 2 : home.expert_layer ? 1 : 0;
      if (home.is_in_files() && own == rank) {
        ranked.push_back(&home);
      }
    }
  }
  return ranked;
}

}  // namespace

std::vector<Need> needs_of(std::span<const Home> homes) {
  std::vector<Need> needs;
  for (const Home& home : homes) {
    needs.push_back(home.need());
  }
  return needs;
}

void settle_on_device(std::span<Home> homes, const std::shared_ptr<Pool>& pool) {
  std::vector<Home*> elsewhere;
  std::size_t bytes = 0;
  for (Home& home : homes) {
    if (home.storage_on(pool->device()) == nullptr) {
      elsewhere.push_back(&home);
      bytes += home.bytes;
    }
  }
  if (!pool->device().is_cuda()) {
    memory::require_host_memory(bytes, "keeping the weights");
  }
  Home::move(elsewhere, pool, false);
}

void settle_within_budget(std::span<Home> homes, Device device, const ResidencyOptions& options,
                          Schedule::Memory& memory) {
  const std::vector<Need> needs = needs_of(homes);
  const std::size_t budget = options.budget.value();
  const std::size_t least = least_budget(needs);
  check_budget(homes, budget, least);
  if (!device.is_cuda()) {
    return;
  }
  auto room =
      static_cast<std::size_t>(options.pin_share * static_cast<double>(detail::spare_host_bytes()));
  std::shared_ptr<Pool> pinned;
  // A compressed size is known only afterwards, so the room that it saves is filled in later
  // rounds.
  for (std::vector<Home*> left = by_gain(homes, Planner(needs, budget, memory));;) {
    std::vector<Home*> chosen;
    std::vector<Home*> compressed;
    std::size_t planned = 0;
    std::erase_if(left, [&](Home* home) {
      if (planned + home->bytes > room) {
        return false;
      }
      planned += chosen.emplace_back(home)->bytes;
      if (options.compress && home->can_compress() &&
          detail::is_worth_compressing(home->bytes, budget, least)) {
        compressed.push_back(home);
      }
      return true;
    });
    if (chosen.empty()) {
      return;
    }
    pinned = pinned ? pinned : Pool::create(Device::pinned());
    Home::compress(compressed, device, std::min(budget, compressing_bytes), pinned);
    std::vector<Home*> plain;
    std::ranges::copy_if(chosen, std::back_inserter(plain), &Home::is_in_files);
    Home::move(plain, pinned, true);
    for (const Home* const home : chosen) {
      room = home->is_in_files() ? 0 : room - std::min(room, home->bytes);  // No memory was left.
    }
  }
}

}  // namespace residency
}  // namespace tonnage
