// Chooses the weights' homes, and moves them there.
#pragma once

#include <span>
#include <tonnage/pool.hpp>

#include "residency/homes.hpp"

namespace tonnage::residency {

std::vector<Need> needs_of(std::span<const Home> homes);

/// For weights that all fit: brings each to the pool's device.
void settle_on_device(std::span<Home> homes, const std::shared_ptr<Pool>& pool);

/// For weights that don't: checks the budget, and for a GPU reads weights from their files into
/// pinned memory, compressed where the budget has room to decode them. `memory` is not used.
void settle_within_budget(std::span<Home> homes, Device device, const ResidencyOptions& options,
                          Schedule::Memory& memory);

}  // namespace tonnage::residency
