// Collects what the conversions of one read or save lose, and decides whether that is an error.
#pragma once

#include <optional>
#include <span>
#include <tonnage/checkpoint.hpp>
#include <vector>

#include "core/loss.hpp"
#include "core/move.hpp"

namespace tonnage::checkpoint {

/// Memory in which the conversions note their losses, one for each tensor.
class LossWatch {
 public:
  /// The tensors outlive this.
  explicit LossWatch(std::span<const TensorInfo> tensors) : tensors_(tensors) {}

  /// The losses for a tensor that becomes `to`, or null if that can lose nothing.
  detail::ConversionLosses* watch(std::size_t tensor, DType to, const detail::Side& from,
                                  bool gpu_may_convert);
  /// One for each tensor. All conversions have ended.
  std::vector<detail::ConversionLosses> losses() const;

 private:
  std::span<const TensorInfo> tensors_;
  // Each is made on first need.
  std::vector<detail::ConversionLosses> by_host_;
  std::optional<Storage> by_gpu_;
};

/// For the option `dtype`: tells `on_overflow` of each tensor that overflowed or became all zeros,
/// and without a handler throws ValueError. `file` starts the message.
void check_losses(const std::string& file, std::span<const TensorInfo> tensors,
                  std::span<const DType> dtypes, std::span<const detail::ConversionLosses> losses,
                  const OverflowHandler& on_overflow);

}  // namespace tonnage::checkpoint
