#pragma once

#include <deque>
#include <tonnage/checkpoint.hpp>

#include "cpu/overflow.hpp"
#include "transfer/meter.hpp"

namespace tonnage::io {

/// Tells the caller of one read or save about its progress and its overflows.
class Reporter {
 public:
  /// `what` starts the message if the job is cancelled. The options outlive this.
  template <class Options>
  Reporter(std::string what, const Options& options)
      : what_(std::move(what)), progress_(options.progress), on_overflow_(options.on_overflow) {}
  Reporter(const Reporter&) = delete;
  Reporter& operator=(const Reporter&) = delete;
  ~Reporter() = default;

  /// Adds `size` elements of a tensor, which outlives this, to the job. Returns the watch that they
  /// must pass, or null.
  cpu::OverflowWatch* expect(const TensorInfo& tensor, std::size_t size, DType to);

  // These throw CancelledError, or whatever a callback throws.
  void start() const { report(0); }
  transfer::Meter& meter() { return meter_; }
  void finish() const;
  void report_all() const { report(total_); }

 private:
  struct Watched {
    Watched(const TensorInfo& of, DType to) : tensor(of), watch(to, of.dtype) {}

    const TensorInfo& tensor;
    cpu::OverflowWatch watch;
  };

  void report(std::size_t done) const;

  std::string what_;
  const Progress& progress_;
  const OverflowHandler& on_overflow_;
  std::size_t total_ = 0;
  std::deque<Watched> watched_;
  transfer::Meter meter_{[this](std::size_t done) {
    if (done < total_) {
      report(done);
    }
  }};
};

}  // namespace tonnage::io
