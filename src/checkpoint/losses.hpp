// Collects what the conversions of one read or save lose, and decides whether that is an error.
#pragma once

#include <optional>
#include <span>
#include <tonnage/checkpoint.hpp>
#include <vector>

#include "core/loss.hpp"
#include "core/move.hpp"

namespace tonnage::checkpoint {

/// Memory in which the conversions note their losses, for each of `count` tensors or requests.
class LossWatch {
 public:
  explicit LossWatch(std::size_t count) : count_(count) {}

  /// The place for the losses of number `index`, or null if becoming `to` can lose nothing.
  detail::ConversionLosses* watch(std::size_t index, DType to, const detail::Side& from,
                                  bool gpu_may_convert);
  /// What each has lost. All conversions must have ended.
  std::vector<detail::ConversionLosses> losses() const;

 private:
  std::size_t count_;
  // Each is made on first need.
  std::vector<detail::ConversionLosses> by_host_;
  std::optional<Storage> by_gpu_;
};

/// Whether the option `dtype` has done worse than round a tensor.
inline bool is_damaged(const detail::ConversionLosses& losses) {
  return losses.overflowed != 0 || losses.became_all_zeros();
}

struct DamagedTensor {
  std::string name;
  /// The dtype that it became.
  DType dtype;
  detail::ConversionLosses losses;
};

/// Tells `on_overflow` of each, and without a handler throws ValueError. `file` starts the message.
void report_damage(const std::string& file, std::span<const DamagedTensor> damaged,
                   const OverflowHandler& on_overflow);

/// Reports the damaged ones among all of a checkpoint's tensors.
void check_losses(const std::string& file, std::span<const TensorInfo> tensors,
                  std::span<const DType> dtypes, std::span<const detail::ConversionLosses> losses,
                  const OverflowHandler& on_overflow);

}  // namespace tonnage::checkpoint
