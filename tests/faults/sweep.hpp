// Makes each allocation, system call and backend call under an operation fail in turn.
#pragma once

#include <cstddef>
#include <functional>

#include "contract/gpu.hpp"
#include "faults/source.hpp"

namespace tonnage::test {

/// One run of an operation, in which one call fails, or that call and all later ones.
class Trial {
 public:
  Trial(Source source, std::size_t successes, bool lasting);

  /// Runs a step with the failures on; the count goes on from the last step. False if it threw,
  /// which it may do only for a failure, and with an error that names the cause.
  template <class Step>
  bool operator()(const Step& step) const {
    return run([](const void* erased) { (*static_cast<const Step*>(erased))(); }, &step);
  }

  Source source() const;
  bool has_failed() const;

 private:
  bool run(void (*call)(const void*), const void* step) const;
};

/// The number of calls that succeed in the trial after one with `successes`. `make test-all` tries
/// every number. `make test` tries the first ones, and then ever fewer.
std::size_t next_trial(std::size_t successes);

using Operation = std::function<void(const Trial&)>;

/// Runs `operation` once for each call in its steps that can fail, and once more with no failure.
/// After each run, the process must hold no more memory, streams, events or files than before.
void sweep(const Operation& operation);

/// The same, each time in a new child, for what the library does only once in a process.
void sweep_first_call(const Operation& operation);

using Faults = GpuTest;

}  // namespace tonnage::test
