#include "checkpoint/losses.hpp"

#include <fmt/format.h>

#include <memory>
#include <tonnage/interop/text.hpp>
#include <tonnage/pool.hpp>

namespace tonnage::checkpoint {

using detail::ConversionLosses;

ConversionLosses* LossWatch::watch(std::size_t index, DType to, const detail::Side& from,
                                   bool gpu_may_convert) {
  if (!detail::can_lose(to, from.quantised != nullptr ? DType::float32 : from.dtype)) {
    return nullptr;
  }
  if (!gpu_may_convert) {
    by_host_.resize(count_);
    return &by_host_[index];
  }
  if (!by_gpu_) {
    by_gpu_.emplace(count_ * sizeof(ConversionLosses), DType::uint8,
                    default_pool(Device::pinned()));
    std::uninitialized_fill_n(static_cast<ConversionLosses*>(by_gpu_->data()), count_,
                              ConversionLosses());
  }
  return static_cast<ConversionLosses*>(by_gpu_->data()) + index;
}

std::vector<ConversionLosses> LossWatch::losses() const {
  std::vector<ConversionLosses> all = by_host_;
  all.resize(count_);
  for (std::size_t index = 0; by_gpu_ && index < all.size(); ++index) {
    all[index] |= static_cast<const ConversionLosses*>(by_gpu_->data())[index];
  }
  return all;
}

void report_damage(const std::string& file, std::span<const DamagedTensor> damaged,
                   const OverflowHandler& on_overflow) {
  if (!on_overflow && !damaged.empty()) {
    const DamagedTensor& first = damaged.front();
    throw ValueError(fmt::format(
        "{}: tensor {} {} {}{}; choose a dtype with more range, exempt it with keep, or accept the "
        "loss with on_overflow (--force in the command)",
        file, detail::quote(first.name),
        first.losses.overflowed != 0 ? "has values that overflow" : "becomes all zeros in",
        name(first.dtype),
        damaged.size() == 1 ? "" : fmt::format(", one of {} that are damaged", damaged.size())));
  }
  for (const DamagedTensor& tensor : damaged) {
    on_overflow(tensor.name);
  }
}

void check_losses(const std::string& file, std::span<const TensorInfo> tensors,
                  std::span<const DType> dtypes, std::span<const ConversionLosses> losses,
                  const OverflowHandler& on_overflow) {
  std::vector<DamagedTensor> damaged;
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    if (is_damaged(losses[at])) {
      damaged.push_back({tensors[at].name, dtypes[at], losses[at]});
    }
  }
  report_damage(file, damaged, on_overflow);
}

}  // namespace tonnage::checkpoint
