// DLPack 1.x: the layout of its structs, and its names for our dtypes.
#pragma once

#include <cstdint>
#include <optional>
#include <tonnage/dtype.hpp>
#include <tonnage/interop/dtype_traits.hpp>

namespace tonnage::python::dlpack {

enum DeviceType : std::int32_t { cpu = 1, cuda = 2, cuda_host = 3, cuda_managed = 13 };

enum Flags : std::uint64_t { read_only = 1, is_copied = 2 };

struct DataType {
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;

  friend bool operator==(DataType, DataType) = default;
};

struct Tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_index;
  std::int32_t axis_count;
  DataType dtype;
  std::int64_t* shape;
  std::int64_t* strides;  // In elements. Null: row-major.
  std::uint64_t byte_offset;
};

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

constexpr std::uint8_t type_code(DType dtype) {
  const detail::DTypeTraits& layout = detail::traits(dtype);
  switch (dtype) {
    case DType::bfloat16:
      return 4;
    case DType::bool_:
      return 6;
    case DType::float8_e4m3fn:
      return 10;
    case DType::float8_e5m2:
      return 12;
    default:
      if (layout.is_float()) {
        return layout.is_complex ? 5 : 2;
      }
      return layout.is_signed ? 0 : 1;
  }
}

constexpr DataType data_type(DType dtype) {
  return {type_code(dtype), static_cast<std::uint8_t>(8 * element_size(dtype)), 1};
}

inline std::optional<DType> dtype_of(DataType type) {
  for (const DType dtype : all_dtypes) {
    if (data_type(dtype) == type) {
      return dtype;
    }
  }
  return std::nullopt;
}

}  // namespace tonnage::python::dlpack
