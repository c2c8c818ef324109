// Living with the interpreter: its lock, its objects' lifetimes, its text and its exceptions.
#pragma once

#include <nanobind/nanobind.h>

#include <concepts>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tonnage/error.hpp>
#include <tonnage/interop/cleanup.hpp>

namespace tonnage::python {

namespace nb = nanobind;
using namespace nb::literals;

/// Releases the GIL for its scope.
class Unlocked : detail::Immovable {
 public:
  Unlocked();
  ~Unlocked();
};

template <class Work>
auto unlocked(const Work& work) {
  const Unlocked scope;
  return work();
}

/// Takes the GIL for a callback. Once Python has begun to exit, a daemon thread stops here for
/// good.
class Locked : detail::Immovable {
 public:
  Locked() noexcept;
  ~Locked();

 private:
  std::optional<PyGILState_STATE> ensured_;  // Unless it is within an `Unlocked` scope.
};

/// Something of Python's that the library holds, and may let go of in any thread.
struct Held : detail::Immovable {
  virtual ~Held() = default;

  /// Set if the library may let go with its locks held, when no Python code may run.
  bool always_later = false;
  Held* next = nullptr;
};

using Owner = std::shared_ptr<const void>;

/// The last handle never waits for the GIL. Without it, `held` is destroyed at the end of the next
/// `Unlocked` scope or by the main thread, and never once Python has begun to exit.
Owner own(std::unique_ptr<Held> held);
Owner own(nb::handle object, bool always_later = false);

/// While it lives, owners that end in this thread are destroyed later, even with the GIL.
class Postponing : detail::Immovable {
 public:
  Postponing();
  ~Postponing();
};

/// One of Python's exceptions, on its way through threads and jobs that don't have the GIL.
class RaisedInPython : public Error {
 public:
  /// `name` is that of the object that raised it.
  RaisedInPython(const std::string& name, const nb::python_error& error);

  /// Gives the exception the first time, and lets go of it: its traceback soon refers to whatever
  /// holds this error, and Python couldn't collect that cycle. Null afterwards.
  nb::object take() const { return nb::len(box_) != 0 ? box_.attr("pop")() : nb::object(); }

 private:
  nb::handle box_;  // A list with the exception.
  Owner owner_;
};

/// Throws StateError if the calling thread would wait for the GIL for good.
void require_python();

/// Runs `call` with the GIL. Python's exceptions become RaisedInPython.
template <class Call>
auto from_any_thread(const std::string& name, const Call& call) {
  require_python();
  const Locked scope;
  const nb::error_scope keep_the_error;  // A dropped job reports while an exception unwinds.
  try {
    return call();
  } catch (const nb::python_error& error) {
    throw RaisedInPython(name, error);
  }
}

/// Takes the result of a call to Python's C interface, and throws if it is null.
template <class Object = nb::object>
Object checked(PyObject* result) {
  if (result == nullptr) {
    throw nb::python_error();
  }
  return nb::steal<Object>(result);
}

/// The same for a call that returns a number, and -1 if it fails.
auto checked(std::signed_integral auto result) {
  if (result == -1 && PyErr_Occurred() != nullptr) {
    throw nb::python_error();
  }
  return result;
}

/// A function of one of the package's Python modules.
inline nb::object helper(const char* module, const char* name) {
  return nb::module_::import_(module).attr(name);
}

/// The functions of tonnage._peers, which know other libraries' objects.
struct Peers {
  static nb::handle find(const char* name) { return helper("tonnage._peers", name).release(); }

  nb::handle dtype_class = find("DType");
  nb::handle dtype_name = find("dtype_name");
  nb::handle device_name = find("device_name");
  nb::handle describe_stream = find("describe_stream");
  nb::handle stream_owner = find("stream_owner");
  nb::handle is_array = find("is_array");
  nb::handle describe_array = find("describe_array");
  nb::handle says_writable = find("says_writable");
  nb::handle count_writes = find("count_writes");
};

const Peers& peers();

// Bytes that aren't UTF-8 become lone surrogates, and back, as in file names.
nb::str to_text(std::string_view text);
std::string from_text(nb::handle text, const char* what);
std::filesystem::path to_path(nb::handle path);
inline nb::str from_path(const std::filesystem::path& path) {
  return checked<nb::str>(PyUnicode_DecodeFSDefault(path.c_str()));
}

std::string type_of(nb::handle object);

/// Sets Python's error for the exception that is being handled.
void raise_in_python() noexcept;

void bind_errors(nb::module_& module);

}  // namespace tonnage::python
