// Which tensors a load or a save converts.
#pragma once

#include <tonnage/checkpoint.hpp>

namespace tonnage::io {

/// Whether a name matches a shell pattern.
bool matches(const std::string& pattern, const std::string& name);

/// The `dtype` and `keep` of a call's options, which outlive it.
class Conversion {
 public:
  /// Throws TypeError unless the dtype is absent or a float.
  Conversion(std::optional<DType> dtype, const std::vector<std::string>& keep);

  DType dtype_for(const TensorInfo& tensor) const;

 private:
  std::optional<DType> dtype_;
  const std::vector<std::string>& keep_;
};

}  // namespace tonnage::io

namespace tonnage::detail {

/// What a load makes of each tensor, for a binding that allocates the destinations itself.
TONNAGE_API std::vector<DType> loaded_dtypes(const Checkpoint& checkpoint,
                                             std::optional<DType> dtype,
                                             const std::vector<std::string>& keep);

}  // namespace tonnage::detail
