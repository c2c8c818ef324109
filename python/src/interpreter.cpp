#include "interpreter.hpp"

#include <atomic>
#include <tonnage/error.hpp>
#include <utility>

namespace tonnage::python {
namespace {

std::atomic<Held*> waiting_list = nullptr;
thread_local int postponements = 0;
/// This thread's state, while an `Unlocked` scope has given up its GIL.
thread_local PyThreadState* released_thread = nullptr;

void release_gil() { released_thread = PyEval_SaveThread(); }
void retake_gil() { PyEval_RestoreThread(std::exchange(released_thread, nullptr)); }

struct HeldObject final : Held {
  nb::object object;
};

void destroy_from(Held* held) {
  const nb::error_scope keep_the_error;
  while (held != nullptr) {
    delete std::exchange(held, held->next);
  }
}

int destroy_waiting(void* /*unused*/) {
  if (waiting_list.load(std::memory_order_relaxed) != nullptr) {
    destroy_from(waiting_list.exchange(nullptr));
  }
  return 0;
}

void let_go(Held* held) {
  if (Py_IsInitialized() == 0) {
    return;
  }
  PyThreadState* const running = _PyThreadState_UncheckedGet();
  if (running != nullptr && running == PyGILState_GetThisThreadState() && !held->always_later &&
      postponements == 0) {
    destroy_from(held);
    return;
  }
  Held* first = waiting_list;
  do {
    held->next = first;
  } while (!waiting_list.compare_exchange_weak(first, held));
  if (first == nullptr) {
    // If Python's queue is full, the end of the next `Unlocked` scope serves.
    static_cast<void>(Py_AddPendingCall(destroy_waiting, nullptr));
  }
}

}  // namespace

Unlocked::Unlocked() { release_gil(); }

Unlocked::~Unlocked() {
  retake_gil();
  destroy_waiting(nullptr);
}

// PyGILState_Ensure reads state that Python frees at exit, while a daemon thread's call goes on.
Locked::Locked() noexcept {
  if (released_thread != nullptr) {
    retake_gil();
  } else {
    ensured_ = PyGILState_Ensure();
  }
}

Locked::~Locked() {
  if (ensured_) {
    PyGILState_Release(*ensured_);
  } else {
    release_gil();
  }
}

Owner own(std::unique_ptr<Held> held) { return {held.release(), let_go}; }

Owner own(nb::handle object, bool always_later) {
  auto held = std::make_unique<HeldObject>();
  held->object = nb::borrow(object);
  held->always_later = always_later;
  return own(std::move(held));
}

Postponing::Postponing() { ++postponements; }
Postponing::~Postponing() { --postponements; }

RaisedInPython::RaisedInPython(const std::string& name, const nb::python_error& error)
    : Error(name + " raised " + nb::repr(error.value()).c_str()) {
  nb::list box;
  box.append(error.value());
  box_ = box;
  owner_ = own(box);
}

void require_python() {
  if (released_thread == nullptr && Py_IsInitialized() == 0) {
    throw StateError("Python has ended");
  }
}

const Peers& peers() {
  static const Peers functions;
  return functions;
}

nb::str to_text(std::string_view text) {
  return checked<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "surrogateescape"));
}

std::string from_text(nb::handle text, const char* what) {
  if (!nb::isinstance<nb::str>(text)) {
    throw TypeError(std::string(what) + " must be a str, not " + type_of(text));
  }
  const auto bytes =
      checked<nb::bytes>(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape"));
  return {bytes.c_str(), bytes.size()};
}

std::filesystem::path to_path(nb::handle path) {
  PyObject* encoded = nullptr;
  const auto bytes = checked<nb::bytes>(
      PyUnicode_FSConverter(path.ptr(), static_cast<void*>(&encoded)) != 0 ? encoded : nullptr);
  return bytes.c_str();
}

std::string type_of(nb::handle object) { return Py_TYPE(object.ptr())->tp_name; }

}  // namespace tonnage::python
