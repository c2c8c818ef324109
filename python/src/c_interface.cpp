// The functions behind <tonnage/python.h>.
#include "bindings.hpp"

// After Python.h.
#include <tonnage/python.h>

namespace tonnage::python {
namespace {

tn_storage* handle_of(PyObject* object) noexcept {
  return Instance<StorageObject>::check_(object) ? &nb::inst_ptr<StorageObject>(object)->handle
                                                 : nullptr;
}

tn_storage* typed_handle_of(PyObject* object, tn_dtype dtype, int on_gpu) noexcept {
  tn_storage* const handle = handle_of(object);
  const bool matches = handle != nullptr && c::from_dtype(handle->value.dtype()) == dtype &&
                       handle->value.device().is_cuda() == (on_gpu != 0);
  return matches ? handle : nullptr;
}

PyObject* wrap_handle(const tn_storage* handle) noexcept {
  try {
    if (handle == nullptr) {
      throw ValueError("tn_python_wrap was given null");
    }
    return wrap(handle->value).release().ptr();
  } catch (...) {
    raise_in_python();
    return nullptr;
  }
}

}  // namespace

void bind_c_interface(nb::module_& module) {
  static tn_python_functions functions{sizeof functions, handle_of, typed_handle_of, wrap_handle};
  module.attr("_C_FUNCTIONS") = checked(PyCapsule_New(&functions, TN_PYTHON_CAPSULE, nullptr));
}

}  // namespace tonnage::python
