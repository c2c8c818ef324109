// Chooses the weights that stay on the device.
//
// The rest of the budget is the window through which the other weights stream. A very large weight,
// such as an embedding, needs a very large window, so it is often cheaper to keep it resident.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace tonnage::residency {

/// One use of a weight.
struct Use {
  std::size_t weight;
  /// The other weights that are held meanwhile.
  std::span<const std::size_t> beside{};
};

/// Says for each weight whether it stays. `pass` holds the uses of one pass, in order.
std::vector<bool> choose_residents(std::span<const std::size_t> sizes, std::span<const Use> pass,
                                   std::size_t budget);

}  // namespace tonnage::residency
