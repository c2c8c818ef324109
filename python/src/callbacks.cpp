#include "callbacks.hpp"

#include <chrono>

namespace tonnage::python {

// Taking the GIL can cost milliseconds, so between the first report and the last it does that only
// now and then.
Progress to_progress(nb::handle function, bool is_job) {
  using Clock = std::chrono::steady_clock;
  static constexpr auto interval = std::chrono::milliseconds(50);
  if (function.is(nb::bool_(true))) {
    return to_progress(helper("tonnage._progress", "Bar")(), is_job);
  }
  if (function.is(nb::bool_(false))) {
    return to_progress(nb::none(), is_job);
  }
  if (function.is_none() && is_job) {
    return {};
  }
  return [function, owner = own(function), last = Clock::time_point()](std::size_t done,
                                                                       std::size_t total) mutable {
    if (done != total && Clock::now() - last < interval) {
      return true;
    }
    const bool goes_on = from_any_thread("a callback", [&] {
      checked(PyErr_CheckSignals());
      return function.is_none() || !function(done, total).is(nb::bool_(false));
    });
    last = Clock::now();
    return goes_on;
  };
}

}  // namespace tonnage::python
