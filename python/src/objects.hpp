// What Python's Storage and Array objects hold.
#pragma once

#include <nanobind/stl/optional.h>

#include <array>
#include <optional>
#include <tonnage/array.hpp>
#include <tonnage/error.hpp>
#include <tonnage/interop/c_handles.hpp>

#include "interpreter.hpp"

namespace tonnage::python {

/// A Python object that holds a `T`.
template <class T>
class Instance : public nb::object {
 public:
  static constexpr auto Name = nb::detail::const_name<T>();  // NOLINT(*-identifier-naming)
  using nb::object::object;
  static bool check_(nb::handle object) {  // NOLINT(*-identifier-naming)
    return nb::isinstance<T>(object) && nb::inst_ready(object);
  }

  T& held() const { return *nb::inst_ptr<T>(*this); }
};

struct StorageObject {
  const Storage& get() const { return handle.value; }

  /// The C interface's, so that extensions can be given it.
  tn_storage handle;
};

/// Its axes are dense, in any order.
struct ArrayObject {
  const Storage& get() const { return storage.held().get(); }
  /// The layout must be row-major.
  Array array() const { return {get(), encoding->is_plain ? layout.shape() : numbers, *encoding}; }

  Instance<StorageObject> storage;  // A view, which holds the elements in place.
  Layout layout;
  const Encoding* encoding;
  /// The shape of the numbers if the encoding isn't plain. The layout is then row-major.
  Shape numbers;
};

/// The names that PyTorch gives to dtypes: in a typed class, and as the method that casts.
struct TypedName {
  DType dtype;
  const char* class_name;
  const char* cast;
};

inline constexpr std::array<TypedName, 12> typed_names{{
    {DType::float64, "DoubleStorage", "double"},
    {DType::float32, "FloatStorage", "float"},
    {DType::float16, "HalfStorage", "half"},
    {DType::int64, "LongStorage", "long"},
    {DType::int32, "IntStorage", "int"},
    {DType::int16, "ShortStorage", "short"},
    {DType::int8, "CharStorage", "char"},
    {DType::uint8, "ByteStorage", "byte"},
    {DType::bool_, "BoolStorage", "bool"},
    {DType::bfloat16, "BFloat16Storage", "bfloat16"},
    {DType::complex128, "ComplexDoubleStorage", "complex_double"},
    {DType::complex64, "ComplexFloatStorage", "complex_float"},
}};

/// An instance of the typed class for its dtype and device, or of Storage where there is none.
Instance<StorageObject> wrap(Storage storage);
Instance<ArrayObject> wrap(const Storage& storage, Layout layout);
Instance<ArrayObject> wrap(const Array& array);

using Integers = nb::typed<nb::tuple, int, nb::ellipsis>;

template <class Integer>
Integers to_tuple(const std::vector<Integer>& values) {
  auto tuple = checked<nb::tuple>(PyTuple_New(std::ssize(values)));
  for (Py_ssize_t at = 0; const Integer value : values) {
    PyTuple_SET_ITEM(tuple.ptr(), at++, nb::cast(value).release().ptr());
  }
  return tuple;
}

/// The name of an encoding with the shape of the numbers, or nothing for a plain one.
std::optional<nb::typed<nb::tuple, nb::str, Integers>> opaque_of(const Encoding& encoding,
                                                                 const Shape& numbers);

/// Lets `make` choose the class of a new object. It takes the class that was called, and then the
/// arguments that `extra` names.
template <class Make, class... Extra>
void define_new(nb::handle type, const Make& make, const Extra&... extra) {
  nb::cpp_function_def(make, nb::scope(type), nb::name("__new__"), "cls"_a, extra...);
  // Python may go on to call this, on a subclass, with the arguments of the base.
  nb::cpp_function_def([](nb::handle /*self*/, const nb::args&, const nb::kwargs&) {},
                       nb::scope(type), nb::name("__init__"), nb::is_method());
}

/// Makes the classes, without their methods.
nb::class_<StorageObject> bind_storage_classes(nb::module_& module);
/// The dtype of a typed class, given itself or by its full name, and whether it is a GPU's.
std::optional<std::pair<DType, bool>> kind_of_class(nb::handle type);
/// Such as "tonnage.cuda.FloatStorage".
std::string class_name(const Storage& storage);

}  // namespace tonnage::python
