#pragma once

#include <pthread.h>

#include <atomic>
#include <memory>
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

/// The process's one `T`, made at the first call. It is never destroyed, so that calls work during
/// exit. A forked child has none of its threads, and makes its own.
template <class T>
T& of_this_process() {
  static std::atomic<T*> current = nullptr;
  static const ForkHandlers handlers(nullptr, nullptr, [] { current = nullptr; });
  T* existing = current;
  if (existing != nullptr) {
    return *existing;
  }
  auto made = std::make_unique<T>();
  return current.compare_exchange_strong(existing, made.get()) ? *made.release() : *existing;
}

/// The same, but a forked child inherits it. Its `mutex` is taken around a fork, so that the child
/// finds it free. If it has a method `in_child`, that runs first. Only the first call can throw.
template <class T>
T& kept_across_forks() {
  static auto* const instance = new T;
  constexpr auto in_child = [] {
    if constexpr (requires { instance->in_child(); }) {
      instance->in_child();
    }
    instance->mutex.unlock();
  };
  static const ForkHandlers handlers([] { instance->mutex.lock(); },
                                     [] { instance->mutex.unlock(); }, in_child);
  return *instance;
}

}  // namespace tonnage::detail
