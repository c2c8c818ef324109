// The steps of a load in which each of several processes reads a share of the bytes.
#include <tonnage/interop/checkpoint_access.hpp>

#include "checkpoint/driver.hpp"

namespace tonnage::detail {

void CheckpointAccess::require_room(const Checkpoint& checkpoint,
                                    std::span<const LoadRequest> requests, Device device) {
  checkpoint::require_room(*checkpoint.contents_, requests, device);
}

std::vector<ConversionLosses> CheckpointAccess::read_watched(const Checkpoint& checkpoint,
                                                             std::span<const ReadRequest> requests,
                                                             ReadOptions options) {
  options.on_overflow = [](const std::string& /*name*/) {};  // Without one, a read doesn't watch.
  checkpoint::Driver driver(checkpoint.contents_, requests, options);
  driver.run();
  std::vector<ConversionLosses> losses(checkpoint.tensors().size());
  for (std::size_t at = 0; at < requests.size(); ++at) {
    losses[driver.requests()[at].tensor] |= driver.losses()[at];
  }
  return losses;
}

void CheckpointAccess::check(const Checkpoint& checkpoint, std::span<const std::size_t> tensors) {
  check_tensors(*checkpoint.contents_, tensors);
}

void CheckpointAccess::check_losses(const Checkpoint& checkpoint, std::span<const DType> dtypes,
                                    std::span<const ConversionLosses> losses,
                                    const OverflowHandler& on_overflow) {
  checkpoint::check_losses(checkpoint.contents_->name, checkpoint.tensors(), dtypes, losses,
                           on_overflow);
}

}  // namespace tonnage::detail
