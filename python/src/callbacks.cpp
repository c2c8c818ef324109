#include "callbacks.hpp"

#include <chrono>

namespace tonnage::python {
namespace {

/// Calls one of Python's functions from any thread, and keeps it alive.
class Callback {
 public:
  Callback(nb::handle function, nb::handle raised)
      : function_(function), raised_(raised), owner_(own(nb::make_tuple(function, raised))) {}

  /// Runs `call(function)` with the GIL.
  template <class Call>
  auto operator()(const Call& call) const {
    if (Py_IsInitialized() == 0 && !raised_.is_none()) {
      throw StateError("Python has ended");
    }
    const Locked scope;
    const nb::error_scope keep_the_error;  // A dropped job reports while an exception unwinds.
    try {
      return call(function_);
    } catch (const nb::python_error& error) {
      if (raised_.is_none()) {
        throw;
      }
      raised_.attr("append")(error.value());
      throw StateError("a callback raised " + std::string(nb::repr(error.value()).c_str()));
    }
  }

 private:
  nb::handle function_;
  nb::handle raised_;
  Owner owner_;
};

}  // namespace

// Taking the GIL can cost milliseconds, so between the first report and the last it does that only
// now and then.
Progress Callbacks::progress(nb::handle function) const {
  using Clock = std::chrono::steady_clock;
  static constexpr auto interval = std::chrono::milliseconds(50);
  if (function.is(nb::bool_(true))) {
    return progress(helper("tonnage._progress", "Bar")());
  }
  if (function.is(nb::bool_(false))) {
    return progress(nb::none());
  }
  if (function.is_none() && !raised_.is_none()) {
    return {};
  }
  return [callback = Callback(function, raised_), last = Clock::time_point()](
             std::size_t done, std::size_t total) mutable {
    if (done != total && Clock::now() - last < interval) {
      return true;
    }
    const bool goes_on = callback([&](nb::handle report) {
      if (PyErr_CheckSignals() != 0) {
        throw nb::python_error();
      }
      return report.is_none() || !report(done, total).is(nb::bool_(false));
    });
    last = Clock::now();
    return goes_on;
  };
}

std::function<void(std::size_t)> Callbacks::index_handler(nb::handle function) const {
  if (function.is_none()) {
    return {};
  }
  return [callback = Callback(function, raised_)](std::size_t index) {
    callback([&](nb::handle handler) { handler(index); });
  };
}

std::function<void()> Callbacks::action(nb::handle function) const {
  if (function.is_none()) {
    return {};
  }
  return [callback = Callback(function, raised_)] { callback([](nb::handle call) { call(); }); };
}

std::function<void(std::span<const std::byte>)> Callbacks::writer(nb::handle function) const {
  return [callback = Callback(function, raised_)](std::span<const std::byte> bytes) {
    callback([&](nb::handle write) {
      write(checked(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(bytes.data()),
                                              static_cast<Py_ssize_t>(bytes.size()))));
    });
  };
}

std::function<void(const std::string&)> Callbacks::text_handler(nb::handle function) const {
  if (function.is_none()) {
    return {};
  }
  return [callback = Callback(function, raised_)](const std::string& text) {
    callback([&](nb::handle handler) { handler(to_text(text)); });
  };
}

}  // namespace tonnage::python
