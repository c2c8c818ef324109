// Python's functions as the library's callbacks.
#pragma once

#include <tonnage/checkpoint.hpp>

#include "interpreter.hpp"

namespace tonnage::python {

/// A blocking call runs its callbacks in its own thread, and their exceptions pass through it.
///
/// A job runs them in any thread, and may outlive Python, so it can't hold Python's exceptions.
/// They go into the list `raised` instead, and the job fails with an error of the library's.
class Callbacks {
 public:
  /// For a blocking call, `raised` is None.
  explicit Callbacks(nb::handle raised = nb::none()) : raised_(raised) {}

  /// True stands for a bar. For a blocking call it also lets Ctrl-C in.
  Progress progress(nb::handle function) const;
  /// Empty for None.
  std::function<void(const std::string&)> text_handler(nb::handle function) const;
  std::function<void(std::size_t)> index_handler(nb::handle function) const;
  std::function<void()> action(nb::handle function) const;
  /// `function` gets a copy of the bytes, which it may keep.
  std::function<void(std::span<const std::byte>)> writer(nb::handle function) const;

 private:
  nb::handle raised_;
};

}  // namespace tonnage::python
