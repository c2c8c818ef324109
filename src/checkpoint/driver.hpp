// The driver under every load and read.
//
// A request names a tensor or a part of one, and has a destination or gets one from a callback. The
// driver cuts its requests into parts. A part is allocated and checked by the caller's thread, and
// is then read as one batch, by that thread or by a job. Once a part has landed, the driver reports
// its requests. So the link works on one part while the caller allocates, or uses, another.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tonnage/loader.hpp>
#include <vector>

#include "checkpoint/read.hpp"
#include "storage/operands.hpp"

namespace tonnage::checkpoint {

/// Some of a driver's requests, by their indices.
using RequestNumbers = std::span<const std::size_t>;

/// Requests that have their destinations, and are read together.
struct Part : detail::Immovable {
  Part(std::shared_ptr<const Contents> contents, RequestNumbers numbers, bool watches);
  /// Cancels the job, and waits for it.
  ~Part();

  void cancel() const;

  std::vector<std::size_t> requests;
  /// What the callback gave for the requests. The operands refer to these.
  std::vector<Operand> allocated;
  std::optional<detail::Operands> operands;
  ReadBatch batch;
  std::optional<Job> job;
  bool has_landed = false;
};

class Driver {
 public:
  using Use = detail::Operands::Use;

  /// A load of whole tensors. A damaged tensor is an error, unless there is an `on_overflow`.
  Driver(std::shared_ptr<const Contents> contents, std::vector<LoadRequest> requests,
         Allocate allocate, LoaderOptions options);
  /// A read to given destinations. `requests` must last until `run` or `start` returns.
  Driver(std::shared_ptr<const Contents> contents, std::span<const ReadRequest> requests,
         const ReadOptions& options);

  /// Reads all the requests before it returns.
  void run();
  /// Allocates and checks all the requests, and reads them in a job, which then calls `then`.
  static Job start(const std::shared_ptr<Driver>& driver, std::function<void()> then = {});

  const Contents& contents() const { return *contents_; }
  const LoaderOptions& options() const { return options_; }
  std::span<const LoadRequest> requests() const { return requests_; }
  /// What the conversion of each request has lost, once it has landed.
  std::span<const detail::ConversionLosses> losses() const { return losses_; }

  // The steps from which ReadAhead makes its schedule.

  std::vector<std::size_t> all_numbers() const;
  /// The bytes that a request counts for in the size of a part.
  std::size_t weight_of(std::size_t request) const;
  /// The first requests that fit in `bytes`, and at least one. Views that interleave with those in
  /// the file join them up to `most_bytes`, so that one job reads their storage once.
  RequestNumbers leading(RequestNumbers numbers, std::size_t bytes, std::size_t most_bytes) const;
  /// Allocates a part. With `Use::blocking` it then reads the part, and otherwise starts its job.
  std::unique_ptr<Part> launch(RequestNumbers numbers, Use use);
  /// Waits for a part and reports its requests, unless that has been done. Throws its job's error.
  void land(Part& part);
  /// Throws ValueError, or tells `on_overflow`, if the conversion has damaged a request.
  void check_losses_of(RequestNumbers numbers) const;

 private:
  using Parts = std::vector<std::unique_ptr<Part>>;

  std::unique_ptr<Part> prepare(RequestNumbers numbers, Use use);
  void add_allocated(Part& part, std::size_t at) const;
  void add_given(Part& part, std::size_t at) const;
  Parts prepare_all(Use use);
  RequestNumbers launch_first_parts(RequestNumbers numbers, std::size_t total, Parts& launched);
  static void follow(const Part& part, transfer::Meter& meter);
  void finish(const Parts& parts, const transfer::Ordering& ordering, transfer::Meter& meter);

  std::shared_ptr<const Contents> contents_;
  /// Starts the message if the work is cancelled.
  std::string what_;
  LoaderOptions options_;
  std::vector<LoadRequest> requests_;
  std::vector<detail::ConversionLosses> losses_;
  /// A load has this callback. A read has instead the two members after it.
  Allocate allocate_;
  std::span<const ReadRequest> given_;
  std::function<void(std::size_t)> on_read_;
};

/// The bytes that a tensor takes once it is loaded.
std::size_t loaded_bytes(const TensorInfo& tensor, DType dtype);

/// Throws OutOfMemoryError for a load to the host that can't fit.
void require_room(const Contents& contents, std::span<const LoadRequest> requests, Device device);

}  // namespace tonnage::checkpoint
