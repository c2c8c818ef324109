// Reads tensors, or parts of them, into memory on any devices.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/contents.hpp"
#include "checkpoint/losses.hpp"
#include "checkpoint/open_sources.hpp"

namespace tonnage::checkpoint {

/// Requests that are read together: the one place where a request becomes moves.
class ReadBatch {
 public:
  /// `count` requests will be added. Unless it `watches`, the losses stay empty.
  ReadBatch(std::shared_ptr<const Contents> contents, std::size_t count, bool watches);

  /// `src` is some of the tensor's `elements_in_file`. Throws if the request can't be done, and
  /// writes nothing.
  void add(std::size_t tensor, const detail::Elements& dst, const detail::Elements& src,
           std::optional<detail::Indices> rows = {});

  /// Reads a weight's packed form to contiguous bytes.
  void add_packed(const detail::Elements& dst, const detail::Packing& packing);

  /// The bytes that it will read.
  std::size_t bytes() const { return ranges_.bytes(); }
  const ReadRanges& ranges() const { return ranges_; }

  /// Refuses destinations that overlap. `run` does this if it hasn't been done.
  void plan();
  /// Reads in the files' order. `meter` may be null.
  void run(const transfer::Ordering& ordering, transfer::Meter* meter, bool direct_io);

  /// What the conversion of each request has lost, after `run`.
  std::vector<detail::ConversionLosses> losses() const { return loss_watch_.losses(); }

 private:
  std::shared_ptr<const Contents> contents_;
  bool watches_;
  std::size_t added_ = 0;
  transfer::Batch batch_;
  std::optional<transfer::Plan> plan_;
  LossWatch loss_watch_;
  ReadRanges ranges_;
};

/// Does a request that is one small run of a local file, bound for pageable memory as it lies,
/// which takes less time than its plan would. False, with nothing done, for any other request.
bool read_without_plan(const Contents& contents, const ReadRequest& request);

/// Whether any of a tensor's values is too large for `dtype`. It reads them, in bounded memory.
bool would_overflow(const Contents& contents, std::size_t tensor, DType dtype);

}  // namespace tonnage::checkpoint
