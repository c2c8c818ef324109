// Dtypes, devices, sizes and streams, in all the forms that users give them.
#pragma once

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <tonnage/dtype.hpp>
#include <tonnage/interop/lent_stream.hpp>
#include <tonnage/stream.hpp>

#include "interpreter.hpp"

namespace tonnage::python {

/// `convert(given, extra...)`, or nothing for None.
auto unless_none(nb::handle given, const auto& convert, auto... extra) {
  return given.is_none() ? std::nullopt : std::optional(convert(given, extra...));
}

DType to_dtype(nb::handle dtype);
Device to_device(nb::handle device);
nb::str from_dtype(DType dtype);
inline nb::str from_device(Device device) { return to_text(device.name()); }

inline std::optional<DType> optional_dtype(nb::handle dtype) {
  return unless_none(dtype, to_dtype);
}

/// With its index, if it is a GPU. None for None.
std::optional<Device> resolved_device(nb::handle device);
/// None is the current GPU. Throws ValueError for the host.
Device to_gpu(nb::handle device);

/// Throws ValueError, which names `what`, unless the integer is from 0 to 2^63 - 1.
std::size_t to_size(nb::handle size, const char* what);
/// The same for a number of bytes, which may also be text such as "8GiB".
std::size_t to_bytes(nb::handle size, const char* what);
void* to_pointer(nb::handle address);
nb::int_ from_pointer(const void* pointer);

/// The stream of one call, which its owner is free to destroy afterwards.
class StreamArgument {
 public:
  explicit StreamArgument(nb::handle stream);
  StreamArgument(void* handle, Device device) { take(handle, device, {}); }

  const Stream& get() const { return lent_ ? lent_->get() : lasting_; }

 private:
  /// Without an owner, it asks the libraries that are loaded for one.
  void take(void* handle, Device device, nb::handle owner);

  Stream lasting_;
  std::optional<detail::LentStream> lent_;
};

/// Lets a bound function return a `T` as a str, alone or in the standard containers. Arguments are
/// converted by the functions above, because a caster can't say what is wrong with one.
template <class T, auto ToText>
struct AsText {
  static constexpr auto Name = nb::detail::const_name("str");  // NOLINT(*-identifier-naming)
  static nb::handle from_cpp(const T& value, auto... /*unused*/) noexcept {
    try {
      return ToText(value).release();
    } catch (...) {
      raise_in_python();
      return {};
    }
  }
};

}  // namespace tonnage::python

namespace nanobind::detail {

namespace ours = tonnage::python;

template <>
struct type_caster<std::string> : ours::AsText<std::string, ours::to_text> {};
template <>
struct type_caster<std::filesystem::path> : ours::AsText<std::filesystem::path, ours::from_path> {};
template <>
struct type_caster<tonnage::DType> : ours::AsText<tonnage::DType, ours::from_dtype> {};
template <>
struct type_caster<tonnage::Device> : ours::AsText<tonnage::Device, ours::from_device> {};

}  // namespace nanobind::detail
