// Loads into memory that the caller allocates as the load goes, so that the first bytes move while
// the later tensors are still being allocated.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <tonnage/checkpoint.hpp>
#include <tonnage/interop/conversion_losses.hpp>
#include <vector>

namespace tonnage::detail {

struct LoadPlan {
  /// The places in the checkpoint's list of the tensors to read, in the order of their need.
  std::vector<std::size_t> tensors;
  /// What each of the checkpoint's tensors becomes.
  std::vector<DType> dtypes;
  Device device = Device::cpu();
  Stream stream{};
  bool direct_io = false;
};

/// Gives new, contiguous memory for each of these tensors, with no work queued on it but on the
/// plan's stream. It runs on the calling thread, and the memory outlasts the load.
using Allocate = std::function<std::vector<void*>(std::span<const std::size_t> tensors)>;

/// As `Checkpoint::load`. When it returns or throws, nothing writes to the memory any more.
TONNAGE_API void load_planned(const Checkpoint& checkpoint, const LoadPlan& plan,
                              const Allocate& allocate, const Progress& progress,
                              const OverflowHandler& on_overflow);

/// Reads a plan's tensors in jobs, ahead of a caller who takes them one at a time. Those that it
/// holds take at most 256 MiB, unless the next is larger. It is for one thread at a time.
class TONNAGE_API ReadAhead {
 public:
  ReadAhead(const Checkpoint& checkpoint, LoadPlan plan, Allocate allocate);
  ReadAhead(const ReadAhead&) = delete;
  ReadAhead& operator=(const ReadAhead&) = delete;
  /// Cancels its jobs, and waits for them.
  ~ReadAhead();

  /// Waits for the next tensor, of which there is one, and returns what its conversion has seen.
  ConversionLosses next();

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace tonnage::detail
