// From exceptions to Torch's error handlers.
#pragma once

#include <string>
#include <tonnage/error.hpp>

namespace tonnage::thc {

struct ArgumentError : ValueError {
  ArgumentError(int argument, const std::string& what) : ValueError(what), argument(argument) {}

  int argument;
};

template <class T>
T& required(T* pointer, int argument, const char* what) {
  if (pointer == nullptr) {
    throw ArgumentError(argument, std::string(what) + " is null");
  }
  return *pointer;
}

/// Keeps the exception that is being handled for `call_handler`.
void keep_error(const char* function) noexcept;
void call_handler();

/// The handler may longjmp, so it runs after the catch, and `work` must need no destructor.
template <class Work>
auto reporting(const char* function, Work work) {
  static_assert(std::is_trivially_destructible_v<Work>);
  try {
    return work();
  } catch (...) {
    keep_error(function);
  }
  call_handler();
  return decltype(work())();
}

}  // namespace tonnage::thc
