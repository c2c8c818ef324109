#include "checkpoint/losses.hpp"

#include <fmt/format.h>

#include <memory>
#include <tonnage/interop/text.hpp>
#include <tonnage/pool.hpp>

namespace tonnage::checkpoint {

using detail::ConversionLosses;

ConversionLosses* LossWatch::watch(std::size_t tensor, DType to, const detail::Side& from,
                                   bool gpu_may_convert) {
  if (!detail::can_lose(to, from.quantised != nullptr ? DType::float32 : from.dtype)) {
    return nullptr;
  }
  if (!gpu_may_convert) {
    by_host_.resize(tensors_.size());
    return &by_host_[tensor];
  }
  if (!by_gpu_) {
    by_gpu_.emplace(tensors_.size() * sizeof(ConversionLosses), DType::uint8,
                    default_pool(Device::pinned()));
    std::uninitialized_fill_n(static_cast<ConversionLosses*>(by_gpu_->data()), tensors_.size(),
                              ConversionLosses());
  }
  return static_cast<ConversionLosses*>(by_gpu_->data()) + tensor;
}

std::vector<ConversionLosses> LossWatch::losses() const {
  std::vector<ConversionLosses> all = by_host_;
  all.resize(tensors_.size());
  for (std::size_t tensor = 0; by_gpu_ && tensor < all.size(); ++tensor) {
    all[tensor] |= static_cast<const ConversionLosses*>(by_gpu_->data())[tensor];
  }
  return all;
}

void check_losses(const std::string& file, std::span<const TensorInfo> tensors,
                  std::span<const DType> dtypes, std::span<const ConversionLosses> losses,
                  const OverflowHandler& on_overflow) {
  std::vector<std::size_t> damaged;
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    if (losses[tensor].overflowed != 0 || losses[tensor].became_all_zeros()) {
      damaged.push_back(tensor);
    }
  }
  if (!on_overflow && !damaged.empty()) {
    const std::size_t first = damaged.front();
    throw ValueError(fmt::format(
        "{}: tensor {} {} {}{}; choose a dtype with more range, exempt it with keep, or accept the "
        "loss with on_overflow (--force in the command)",
        file, detail::quote(tensors[first].name),
        losses[first].overflowed != 0 ? "has values that overflow" : "becomes all zeros in",
        name(dtypes[first]),
        damaged.size() == 1 ? "" : fmt::format(", one of {} that are damaged", damaged.size())));
  }
  for (const std::size_t tensor : damaged) {
    on_overflow(tensors[tensor].name);
  }
}

}  // namespace tonnage::checkpoint
