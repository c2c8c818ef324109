#pragma once

#include <functional>
#include <tonnage/job.hpp>

#include "interpreter.hpp"

namespace tonnage::python {

/// What a tonnage.Job holds.
struct JobObject : Job {
  /// Makes Python's form of the result of a job that has succeeded. Without one, that is None.
  std::function<nb::object()> value{};
};

}  // namespace tonnage::python
