#include "io/conversion.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <tonnage/error.hpp>

#include "core/dtype_traits.hpp"

namespace tonnage::io {

bool matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

Conversion::Conversion(std::optional<DType> dtype, const std::vector<std::string>& keep)
    : dtype_(dtype), keep_(keep) {
  if (dtype && !detail::is_real_float(*dtype)) {
    throw TypeError(
        fmt::format("a checkpoint converts to a float dtype, and {} is not one", name(*dtype)));
  }
}

DType Conversion::dtype_for(const TensorInfo& tensor) const {
  const auto keeps = [&](const std::string& pattern) { return matches(pattern, tensor.name); };
  const bool converts = detail::is_real_float(tensor.dtype) && element_size(tensor.dtype) > 1 &&
                        std::none_of(keep_.begin(), keep_.end(), keeps);
  return converts ? dtype_.value_or(tensor.dtype) : tensor.dtype;
}

}  // namespace tonnage::io

std::vector<tonnage::DType> tonnage::detail::loaded_dtypes(const Checkpoint& checkpoint,
                                                           std::optional<DType> dtype,
                                                           const std::vector<std::string>& keep) {
  const io::Conversion conversion(dtype, keep);
  std::vector<DType> dtypes;
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    dtypes.push_back(conversion.dtype_for(tensor));
  }
  return dtypes;
}
