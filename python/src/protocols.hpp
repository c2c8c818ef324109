// What the protocols for exchanging arrays fix: their names for our dtypes, and DLPack's structs.
#pragma once

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <tonnage/interop/dtype_traits.hpp>

namespace tonnage::python {
namespace dlpack {

using Tensor = nanobind::dlpack::dltensor;
using DataType = nanobind::dlpack::dtype;
using Code = nanobind::dlpack::dtype_code;

enum DeviceType : std::int32_t { cpu = 1, cuda = 2, cuda_host = 3, cuda_managed = 13 };

enum Flags : std::uint64_t { read_only = 1, is_copied = 2 };

/// Before version 1.
struct OldManaged {
  static constexpr const char* name = "dltensor";
  static constexpr const char* used_name = "used_dltensor";

  Tensor tensor;
  void* context;
  void (*deleter)(OldManaged*);
};

struct Managed {
  static constexpr const char* name = "dltensor_versioned";
  static constexpr const char* used_name = "used_dltensor_versioned";

  std::uint32_t major;
  std::uint32_t minor;
  void* context;
  void (*deleter)(Managed*);
  std::uint64_t flags;
  Tensor tensor;
};

/// The start of the table of C functions that an array's class may have, from DLPack 1.2 on.
struct Exchange {
  static constexpr const char* name = "dlpack_exchange_api";

  std::uint32_t major;
  std::uint32_t minor;
  void* older_table;
  void* allocate;
  void* to_managed;
  void* from_managed;
  /// May be null. The result holds nothing, and its shape and strides are the object's own.
  int (*describe)(void* object, Tensor* tensor);
};

}  // namespace dlpack

/// A dtype in DLPack, in the buffer protocol, and as one of NumPy's type strings.
struct Format {
  constexpr dlpack::DataType in_dlpack() const {
    return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * element_size(dtype)), 1};
  }

  DType dtype;
  dlpack::Code code;
  // Null for the dtypes that only DLPack has.
  const char* buffer = nullptr;
  const char* type_string = nullptr;
};

/// In the order of DType.
inline constexpr std::array<Format, detail::dtype_count> formats{{
    {DType::bool_, dlpack::Code::Bool, "?", "|b1"},
    {DType::uint8, dlpack::Code::UInt, "B", "|u1"},
    {DType::int8, dlpack::Code::Int, "b", "|i1"},
    {DType::int16, dlpack::Code::Int, "h", "<i2"},
    {DType::uint16, dlpack::Code::UInt, "H", "<u2"},
    {DType::int32, dlpack::Code::Int, "i", "<i4"},
    {DType::uint32, dlpack::Code::UInt, "I", "<u4"},
    {DType::int64, dlpack::Code::Int, "l", "<i8"},
    {DType::uint64, dlpack::Code::UInt, "L", "<u8"},
    {DType::float8_e4m3fn, dlpack::Code::Float8_E4M3FN},
    {DType::float8_e5m2, dlpack::Code::Float8_E5M2},
    {DType::float16, dlpack::Code::Float, "e", "<f2"},
    {DType::bfloat16, dlpack::Code::Bfloat},
    {DType::float32, dlpack::Code::Float, "f", "<f4"},
    {DType::float64, dlpack::Code::Float, "d", "<f8"},
    {DType::complex64, dlpack::Code::Complex, "Zf", "<c8"},
    {DType::complex128, dlpack::Code::Complex, "Zd", "<c16"},
}};
static_assert(std::ranges::equal(formats, all_dtypes, {}, &Format::dtype));

constexpr const Format& format_of(DType dtype) { return formats.at(detail::row(dtype)); }

inline std::optional<DType> dtype_of(dlpack::DataType type) {
  const auto* const found = std::ranges::find(formats, type, &Format::in_dlpack);
  return found != formats.end() ? std::optional(found->dtype) : std::nullopt;
}

}  // namespace tonnage::python
