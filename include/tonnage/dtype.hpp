#pragma once

#include <array>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <tonnage/export.hpp>
#include <tuple>
#include <type_traits>

namespace tonnage {

enum class DType : std::uint8_t {
  bool_,
  uint8,
  int8,
  int16,
  uint16,
  int32,
  uint32,
  int64,
  uint64,
  float8_e4m3fn,
  float8_e5m2,
  float16,
  bfloat16,
  float32,
  float64,
  complex64,
  complex128,
};

/// The bits of a float that C++ has no type for. `cast` converts to and from it, and `==`
/// compares the bits.
template <int ExponentBits, int MantissaBits, bool HasInfinity>
struct SmallFloat {
  std::conditional_t<(ExponentBits + MantissaBits < 8), std::uint8_t, std::uint16_t> bits;

  friend constexpr bool operator==(SmallFloat, SmallFloat) = default;
};

using Float8E4M3FN = SmallFloat<4, 3, false>;
using Float8E5M2 = SmallFloat<5, 2, true>;
using Float16 = SmallFloat<5, 10, true>;
using BFloat16 = SmallFloat<8, 7, true>;

namespace detail {

template <class T>
struct DTypeRow {
  using Type = T;
  DType dtype;
  std::string_view name;
};

/// The one table of dtypes, in the order of the enumeration. Kernels, sizes and names follow it.
inline constexpr std::tuple dtype_table{
    DTypeRow<bool>{DType::bool_, "bool"},
    DTypeRow<std::uint8_t>{DType::uint8, "uint8"},
    DTypeRow<std::int8_t>{DType::int8, "int8"},
    DTypeRow<std::int16_t>{DType::int16, "int16"},
    DTypeRow<std::uint16_t>{DType::uint16, "uint16"},
    DTypeRow<std::int32_t>{DType::int32, "int32"},
    DTypeRow<std::uint32_t>{DType::uint32, "uint32"},
    DTypeRow<std::int64_t>{DType::int64, "int64"},
    DTypeRow<std::uint64_t>{DType::uint64, "uint64"},
    DTypeRow<Float8E4M3FN>{DType::float8_e4m3fn, "float8_e4m3fn"},
    DTypeRow<Float8E5M2>{DType::float8_e5m2, "float8_e5m2"},
    DTypeRow<Float16>{DType::float16, "float16"},
    DTypeRow<BFloat16>{DType::bfloat16, "bfloat16"},
    DTypeRow<float>{DType::float32, "float32"},
    DTypeRow<double>{DType::float64, "float64"},
    DTypeRow<std::complex<float>>{DType::complex64, "complex64"},
    DTypeRow<std::complex<double>>{DType::complex128, "complex128"},
};

/// An array of `project(row)` for each row of the table.
template <class Project>
constexpr auto dtype_column(Project project) {
  return std::apply([&](auto... rows) { return std::array{project(rows)...}; }, dtype_table);
}

/// Integer types match by size and sign, so that `long long` and `char` have a dtype too.
template <class A, class B>
inline constexpr bool same_element = std::is_same_v<A, B> ||
                                     (std::is_integral_v<A> && std::is_integral_v<B> &&
                                      !std::is_same_v<A, bool> && !std::is_same_v<B, bool> &&
                                      sizeof(A) == sizeof(B) &&
                                      std::is_signed_v<A> == std::is_signed_v<B>);

/// The row of `T`, or the number of rows where it has none.
template <class T>
constexpr std::size_t row_of() {
  const auto matches = dtype_column([]<class U>(DTypeRow<U>) { return same_element<T, U>; });
  std::size_t row = 0;
  while (row < matches.size() && !matches[row]) {
    ++row;
  }
  return row;
}

inline constexpr auto dtype_names = dtype_column([](auto row) { return row.name; });
inline constexpr auto dtype_sizes = dtype_column([]<class T>(DTypeRow<T>) { return sizeof(T); });

}  // namespace detail

inline constexpr auto all_dtypes = detail::dtype_column([](auto row) { return row.dtype; });

/// A C++ type that has a dtype.
template <class T>
concept Element = std::is_object_v<T> &&(detail::row_of<std::remove_cv_t<T>>() < all_dtypes.size());

template <Element T>
inline constexpr DType dtype_of = all_dtypes[detail::row_of<std::remove_cv_t<T>>()];

constexpr std::string_view name(DType dtype) {
  return detail::dtype_names.at(static_cast<std::size_t>(dtype));
}

constexpr std::size_t element_size(DType dtype) {
  return detail::dtype_sizes.at(static_cast<std::size_t>(dtype));
}

/// The inverse of `name`. Throws ValueError, which lists the names.
TONNAGE_API DType parse_dtype(std::string_view text);

}  // namespace tonnage
