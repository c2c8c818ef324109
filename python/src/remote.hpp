// Paths that are URLs, beneath tonnage._remote.
#pragma once

#include <tonnage/interop/wait_hook.hpp>
#include <tonnage/remote.hpp>
#include <tonnage/source.hpp>

#include "interpreter.hpp"

namespace tonnage::python {

/// How to reach `path`, which may also be a source or a sink. `given` is a tonnage.Remote or None.
Remote to_remote(nb::handle path, nb::handle given);

/// Runs Python's signal handlers, and throws what they raise. The caller doesn't hold the GIL.
void check_signals();

/// `unlocked`, for a call that may wait for a network and has no Progress to let Ctrl-C in.
template <class Work>
auto interruptible(const Work& work) {
  const detail::WaitHook hook(check_signals);
  return unlocked(work);
}

/// Calls `open` with a Source or a path, whichever `given` is, and without the GIL.
template <class Open>
auto with_source(nb::handle given, const Open& open) {
  const auto without_gil = [&](const auto& from) {
    return interruptible([&] { return open(from); });
  };
  return nb::isinstance<Source>(given) ? without_gil(nb::cast<const Source&>(given))
                                       : without_gil(to_path(given));
}

/// One of the library's calls that take a path and how to reach it, as a function for Python.
template <auto Call>
auto at_path(nb::handle path, nb::handle given) {
  const auto file = to_path(path);
  const Remote remote = to_remote(path, given);
  return interruptible([&] { return Call(file, remote); });
}

}  // namespace tonnage::python
