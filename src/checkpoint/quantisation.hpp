// Which tensors the option `quantize` of a save applies to, and what they become.
//
// Readers expect fp8 only in linear layers, and a checkpoint doesn't say which modules those are.
// So this goes by names: it takes the matrices of the numbered layers, and leaves those whose names
// show another kind of module. The config lists every matrix that it leaves. architectures.hpp has
// the exceptions.
#pragma once

#include <span>
#include <tonnage/checkpoint.hpp>

#include "checkpoint/architectures.hpp"
#include "encodings/quantised.hpp"

namespace tonnage::checkpoint {

struct Quantisation {
  /// `model_types` are those of the config that will declare it. Throws a ValueError, which doesn't
  /// name the file, for an unknown scheme, for tensors that are quantised already, if it applies to
  /// none, and if transformers couldn't load the result.
  Quantisation(std::span<const TensorInfo> tensors, std::span<const std::string_view> model_types,
               const SaveOptions& options);

  /// The tensor of scales for a weight that would otherwise be saved as `dtype`.
  TensorInfo scales_of(const TensorInfo& weight, DType dtype) const;

  /// The weight of that shape whose codes and scales lie at those places, both row-major.
  detail::Quantised weight_at(const Shape& shape, const detail::Side& codes,
                              const detail::Side& scales) const;

  /// Each square of this side has a scale. With 0, each row has one.
  std::size_t block;
  /// For each tensor.
  std::vector<bool> is_chosen;
  /// The JSON of a quantization_config.
  std::string config;
  /// Set where only `force` let it go on.
  std::string warning;

 private:
  std::vector<std::string> patterns_of_renamed(const std::vector<std::string>& chosen,
                                               std::span<const TensorInfo* const> left,
                                               const Architecture& architecture,
                                               const SaveOptions& options);
  void refuse_unless_forced(const std::string& cause, const SaveOptions& options);
};

}  // namespace tonnage::checkpoint
