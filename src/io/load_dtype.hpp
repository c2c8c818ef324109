// Which tensors of a file a load converts.
#pragma once

#include <tonnage/checkpoint.hpp>

namespace tonnage::io {

/// Throws TypeError unless the options' dtype is absent or a float.
void check_load_dtype(const LoadOptions& options);

/// Whether a name matches a shell pattern.
bool matches(const std::string& pattern, const std::string& name);

DType load_dtype(const TensorInfo& tensor, const LoadOptions& options);

}  // namespace tonnage::io
