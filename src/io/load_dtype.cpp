#include "io/load_dtype.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <tonnage/error.hpp>

#include "core/dtype_traits.hpp"

namespace tonnage::io {

void check_load_dtype(const LoadOptions& options) {
  if (options.dtype && !detail::is_real_float(*options.dtype)) {
    throw TypeError(fmt::format("a checkpoint converts to a float dtype, and {} is not one",
                                name(*options.dtype)));
  }
}

bool matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

DType load_dtype(const TensorInfo& tensor, const LoadOptions& options) {
  const auto keeps = [&](const std::string& pattern) { return matches(pattern, tensor.name); };
  const bool converts = options.dtype && detail::is_real_float(tensor.dtype) &&
                        element_size(tensor.dtype) > 1 &&
                        std::none_of(options.keep.begin(), options.keep.end(), keeps);
  return converts ? *options.dtype : tensor.dtype;
}

}  // namespace tonnage::io
