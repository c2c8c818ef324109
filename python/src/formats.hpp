// Dtypes in the buffer protocol and in NumPy's type strings.
#pragma once

#include <array>
#include <tonnage/dtype.hpp>

namespace tonnage::python {

struct Format {
  DType dtype;
  const char* buffer;
  const char* type_string;
};

/// Neither has a name for bfloat16 or fp8.
inline constexpr std::array<Format, 14> formats{{
    {DType::bool_, "?", "|b1"},
    {DType::uint8, "B", "|u1"},
    {DType::int8, "b", "|i1"},
    {DType::int16, "h", "<i2"},
    {DType::uint16, "H", "<u2"},
    {DType::int32, "i", "<i4"},
    {DType::uint32, "I", "<u4"},
    {DType::int64, "l", "<i8"},
    {DType::uint64, "L", "<u8"},
    {DType::float16, "e", "<f2"},
    {DType::float32, "f", "<f4"},
    {DType::float64, "d", "<f8"},
    {DType::complex64, "Zf", "<c8"},
    {DType::complex128, "Zd", "<c16"},
}};

constexpr const Format* format_of(DType dtype) {
  for (const Format& format : formats) {
    if (format.dtype == dtype) {
      return &format;
    }
  }
  return nullptr;
}

}  // namespace tonnage::python
