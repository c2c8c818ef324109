#include "thc/errors.hpp"

#include <THC/THGeneral.h>

#include <array>
#include <optional>

namespace tonnage::thc {
namespace {

template <class Function>
struct Handler {
  Function function;
  void* data;
};

thread_local Handler<THErrorHandlerFunction> on_error{};
thread_local Handler<THArgErrorHandlerFunction> on_argument_error{};

/// Of fixed size, so that a longjmp leaves nothing to free.
thread_local std::array<char, 4096> message{};
thread_local std::optional<int> argument;

}  // namespace

void keep_error(const char* function) noexcept {
  const auto keep = [&](const char* cause) {
    std::snprintf(message.data(), message.size(), "%s: %s", function, cause);
  };
  argument.reset();
  try {
    throw;
  } catch (const ArgumentError& error) {
    argument = error.argument;
    keep(error.what());
  } catch (const std::bad_alloc&) {
    keep("the host is out of memory");
  } catch (const std::exception& error) {
    keep(error.what());
  } catch (...) {
    keep("an allocator threw something that is not a std::exception");
  }
}

void call_handler() {
  if (argument && on_argument_error.function != nullptr) {
    on_argument_error.function(*argument, message.data(), on_argument_error.data);
  } else if (on_error.function != nullptr) {
    on_error.function(message.data(), on_error.data);
  } else {
    std::fprintf(stderr, "%s\n", message.data());
    std::exit(1);  // NOLINT(*-mt-unsafe)
  }
}

}  // namespace tonnage::thc

void THSetErrorHandler(THErrorHandlerFunction handler, void* data) {
  tonnage::thc::on_error = {handler, data};
}

void THSetArgErrorHandler(THArgErrorHandlerFunction handler, void* data) {
  tonnage::thc::on_argument_error = {handler, data};
}
