#pragma once

#include <cstddef>
#include <tonnage/interop/cleanup.hpp>

#include "stopwatch.hpp"

namespace tonnage::cli {

/// Draws on standard error if that is a terminal, and wipes its line when destroyed.
class ProgressBar : detail::Immovable {
 public:
  ProgressBar();
  ~ProgressBar();

  /// Serves as a `Progress`, which cancels the work once an interrupt has been deferred.
  bool operator()(std::size_t done, std::size_t total);

 private:
  bool on_terminal_;
  Stopwatch clock_;
  double next_second_ = 0;
  int drawn_ = 0;  // The columns that it covers.
};

}  // namespace tonnage::cli
