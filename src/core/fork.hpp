#pragma once

#include <pthread.h>

#include <tonnage/error.hpp>

namespace tonnage::detail {

/// Handlers that run at every later fork. Any of them may be null.
struct ForkHandlers {
  ForkHandlers(void (*before)(), void (*in_parent)(), void (*in_child)()) {
    if (const int error = pthread_atfork(before, in_parent, in_child); error != 0) {
      throw SystemError("can't register a fork handler", error);
    }
  }
};

}  // namespace tonnage::detail
