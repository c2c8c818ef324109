// Paths that are URLs, beneath tonnage._remote.
#pragma once

#include <tonnage/interop/wait_hook.hpp>
#include <tonnage/remote.hpp>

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

}  // namespace tonnage::python
