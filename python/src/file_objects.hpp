// Python's bytes and file objects as the library's sources, beneath tonnage._sources.
#pragma once

#include <tonnage/source.hpp>

#include "remote.hpp"

namespace tonnage::python {

/// `given` is a `Source` of tonnage._sources. The result keeps the Python objects alive.
Source to_source(nb::handle given);

/// Calls `open` with a Source or a path, whichever `given` is, and without the GIL.
template <class Open>
auto with_source(nb::handle given, const Open& open) {
  const auto without_gil = [&](const auto& from) {
    return interruptible([&] { return open(from); });
  };
  return nb::isinstance<nb::tuple>(given) ? without_gil(to_source(given))
                                          : without_gil(to_path(given));
}

}  // namespace tonnage::python
