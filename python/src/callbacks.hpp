// Python's functions as the library's callbacks, which any thread may call.
#pragma once

#include <tonnage/checkpoint.hpp>

#include "arguments.hpp"

namespace tonnage::python {

/// True stands for a bar. For a blocking call the result also lets Ctrl-C in.
Progress to_progress(nb::handle function, bool is_job = false);

/// Empty for None. The result keeps the function alive.
template <class... Arguments>
std::function<void(const Arguments&...)> to_handler(nb::handle function) {
  if (function.is_none()) {
    return {};
  }
  return [function, owner = own(function)](const Arguments&... arguments) {
    from_any_thread("a callback", [&] { function(arguments...); });
  };
}

}  // namespace tonnage::python
