// The dtypes that are carried as bytes.
#pragma once

#include <string_view>
#include <tonnage/array.hpp>

namespace tonnage::detail {

bool is_opaque_dtype(std::string_view name);

/// Throws ValueError for an unknown dtype, or a shape that overflows or ends within a byte.
Shape byte_shape(const Opaque& opaque);

/// Throws a TypeError that names `what` if opaque bytes would become anything but uint8.
TONNAGE_API void refuse_converting(const std::optional<Opaque>& opaque, DType to,
                                   std::string_view what);

}  // namespace tonnage::detail
