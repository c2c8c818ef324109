#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <tonnage/export.hpp>
#include <utility>

namespace tonnage {

namespace transfer {
struct JobState;
}

/// Hears a line about something odd that doesn't stop the call.
using WarningHandler = std::function<void(const std::string& message)>;

/// In bytes of the sources.
struct JobProgress {
  std::size_t done = 0;
  std::size_t total = 0;
};

/// A handle to a copy, a load or a save that runs in the background. Copies of a handle share the
/// job, and calls are safe from any thread.
///
/// A job keeps its storages alive. Its sources must not change, and its destinations must not be
/// used, until it is done; `save_async` is the exception. Dropping a job doesn't cancel it. A
/// normal exit waits for saves, and cancels the others.
class TONNAGE_API Job {
 public:
  explicit Job(std::shared_ptr<transfer::JobState> state) : state_(std::move(state)) {}
  // A move is a copy, so that no handle is ever null.
  Job(const Job&) = default;
  Job& operator=(const Job&) = default;
  ~Job() = default;

  /// Whether it has ended, in any way.
  bool done() const;
  JobProgress progress() const;
  /// Asks it to stop, and doesn't wait. Unless it was nearly done, it then fails with
  /// CancelledError: a copy's destinations hold a part of the data, and a save replaces nothing.
  void cancel() const;
  /// Waits for at most that long, and returns `done()`.
  bool wait_for(std::chrono::duration<double> timeout) const;
  /// Waits until it is done, and throws its error if it failed.
  void result() const;

  /// An error that nobody got from `result` is reported when the last handle goes, or at exit: to
  /// this handler, in whichever thread that happens, and without one on standard error. If it is a
  /// save's, the process also exits with status 1 in place of 0.
  void report_to(WarningHandler handler) const;

 private:
  std::shared_ptr<transfer::JobState> state_;
};

/// A job that gives a value.
template <class Value>
class JobOf : public Job {
 public:
  JobOf(const Job& job, std::shared_ptr<const Value> value) : Job(job), value_(std::move(value)) {}
  JobOf(const JobOf&) = default;
  JobOf& operator=(const JobOf&) = default;
  ~JobOf() = default;

  /// Waits until it is done, and throws its error if it failed.
  Value result() const {
    Job::result();
    return *value_;
  }

 private:
  std::shared_ptr<const Value> value_;
};

}  // namespace tonnage
