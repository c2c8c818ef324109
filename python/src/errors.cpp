// The library's exceptions as Python's.
#include <cstring>
#include <tonnage/error.hpp>

#include "interpreter.hpp"

namespace tonnage::python {
namespace {

PyObject* out_of_memory_error = nullptr;

nb::object message_of(const std::exception& error, std::size_t skipped = 0) {
  const char* const text = error.what() + skipped;
  return nb::steal(
      PyUnicode_DecodeUTF8(text, static_cast<Py_ssize_t>(std::strlen(text)), "backslashreplace"));
}

/// Those of an OSError, which prints its file's name itself.
nb::object arguments_of(const SystemError& error) {
  const std::string path = error.path();
  const int number = error.code().value();
  if (path.empty()) {
    return nb::steal(Py_BuildValue("(iO)", number, message_of(error).ptr()));
  }
  const bool starts_with_path = std::string_view(error.what()).starts_with(path + ": ");
  return nb::steal(Py_BuildValue("(iON)", number,
                                 message_of(error, starts_with_path ? path.size() + 2 : 0).ptr(),
                                 PyUnicode_DecodeFSDefault(path.c_str())));
}

void set_error(PyObject* type, const nb::object& value) {
  if (value.is_valid()) {  // Otherwise making it has set an error.
    PyErr_SetObject(type, value.ptr());
  }
}

/// Other exceptions pass.
void translate(const std::exception_ptr& exception, void* /*unused*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const RaisedInPython& error) {
    const nb::object raised = error.take();
    raised.is_valid() ? set_error(raised.type().ptr(), raised)
                      : set_error(PyExc_RuntimeError, message_of(error));
  } catch (const IndexError& error) {
    set_error(PyExc_IndexError, message_of(error));
  } catch (const ValueError& error) {
    set_error(PyExc_ValueError, message_of(error));
  } catch (const TypeError& error) {
    set_error(PyExc_TypeError, message_of(error));
  } catch (const OutOfMemoryError& error) {
    set_error(out_of_memory_error, message_of(error));
  } catch (const SystemError& error) {  // The number picks a subclass, such as FileNotFoundError.
    set_error(PyExc_OSError, arguments_of(error));
  } catch (const Error& error) {
    set_error(PyExc_RuntimeError, message_of(error));
  }
}

}  // namespace

void raise_in_python() noexcept {
  try {
    translate(std::current_exception(), nullptr);
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const nb::builtin_exception& error) {
    const bool is_refusal = error.type() == nb::exception_type::buffer_error;
    set_error(is_refusal ? PyExc_BufferError : PyExc_RuntimeError, message_of(error));
  } catch (const std::exception& error) {
    set_error(PyExc_RuntimeError, message_of(error));
  }
}

void bind_errors(nb::module_& module) {
  out_of_memory_error = checked(PyErr_NewExceptionWithDoc(
                                    "tonnage._core.OutOfMemoryError",
                                    "Host, pinned or GPU memory ran out, or a limit was reached.",
                                    PyExc_MemoryError, nullptr))
                            .release()
                            .ptr();
  module.attr("OutOfMemoryError") = nb::handle(out_of_memory_error);
  nb::register_exception_translator(translate);
}

}  // namespace tonnage::python
