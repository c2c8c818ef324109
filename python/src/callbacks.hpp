// Python's functions as the library's callbacks, which any thread may call.
#pragma once

#include <tonnage/checkpoint.hpp>

#include "interpreter.hpp"

namespace tonnage::python {

/// True stands for a bar. For a blocking call the result also lets Ctrl-C in.
Progress to_progress(nb::handle function, bool is_job = false);

// What a Python function gets for each kind of argument. Bytes are copied, so it may keep them.
inline std::size_t as_argument(std::size_t number) { return number; }
inline nb::str as_argument(const std::string& text) { return to_text(text); }
inline nb::object as_argument(std::span<const std::byte> bytes) {
  return checked(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(bytes.data()),
                                           static_cast<Py_ssize_t>(bytes.size())));
}

/// Empty for None. The result keeps the function alive.
template <class... Arguments>
std::function<void(const Arguments&...)> to_handler(nb::handle function) {
  if (function.is_none()) {
    return {};
  }
  return [function, owner = own(function)](const Arguments&... arguments) {
    from_any_thread("a callback", [&] { function(as_argument(arguments)...); });
  };
}

}  // namespace tonnage::python
