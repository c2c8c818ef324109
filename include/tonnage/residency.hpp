#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <tonnage/checkpoint.hpp>
#include <tonnage/export.hpp>
#include <tonnage/packed.hpp>
#include <variant>
#include <vector>

namespace tonnage {

namespace residency {
class State;
}
namespace detail {
struct ResidencyAccess;
}

/// One of the weights of a Residency, and its home: where it is kept while the device hasn't it.
struct Weight {
  /// If the home is a checkpoint, this is the name of its tensor there.
  std::string name;
  /// A view's memory must not change meanwhile. A checkpoint that was opened with `dequantize`
  /// gives its quantised weights packed.
  std::variant<View, Packed, Checkpoint> home;
  /// The dtype of its numbers on the device. The default is the home's.
  std::optional<DType> dtype{};
  /// False decodes a checkpoint's quantised weight as it is fetched, and not at each use.
  bool stays_packed = true;
};

struct ResidencyOptions {
  /// A GPU, or `cpu`.
  Device device = Device::cuda();
  /// The most bytes of weights on the device, the largest decoded one included. If there is no
  /// budget, or all weights fit, they go to the device at once and stay there.
  std::optional<std::size_t> budget{};
  /// Otherwise, for a GPU, checkpoints' weights are read into pinned memory up to this share of
  /// the host's free memory. The rest stay in their files.
  double pin_share = 0.5;
};

/// In bytes of weights.
struct ResidencyUsage {
  /// Chosen to stay on the device.
  std::size_t resident_bytes = 0;
  /// The most that were on the device at once, stored and decoded.
  std::size_t peak_bytes = 0;
  /// All that were streamed to the device so far.
  std::size_t fetched_bytes = 0;
  /// In pinned memory on the host.
  std::size_t pinned_bytes = 0;
};

/// Keeps a model's weights within a budget of a device's memory, and lends them out for each use.
///
/// It learns the order of the uses, keeps what fits on the device, and fetches the rest ahead of
/// their turns. A quantised weight is kept and fetched packed, and is decoded at each use. Calls
/// are safe from any thread. With a stream they only queue work, but they wait for a weight that
/// comes from a file or from pageable memory. A CUDA graph can capture them if all weights fit.
class TONNAGE_API Residency {
 public:
  /// Weights are numbered in this order, which is the first guess at the order of their uses.
  /// Throws a ValueError that names the least budget that works, if the budget is below that.
  explicit Residency(std::vector<Weight> weights, const ResidencyOptions& options = {});
  /// All of a checkpoint's tensors, in the order of `tensors()`.
  explicit Residency(const Checkpoint& checkpoint, const ResidencyOptions& options = {});
  Residency(const Residency&) = delete;
  Residency& operator=(const Residency&) = delete;
  ~Residency();

  /// The weight's numbers on the device, row-major, to be read by later work on `stream`. The
  /// weight stays until `release`, and after that for as long as a handle to the array exists. Only
  /// weights that are held so can exceed the budget.
  ///
  /// Throws FormatError if the weight's file has changed or has been removed. After any error the
  /// weight is not held, and the next call tries again.
  Array acquire(std::size_t weight, const Stream& stream = {});
  /// Comes once for each `acquire`, when the work that reads the array has been queued. Drop the
  /// array first, so that its room can be used at once.
  void release(std::size_t weight, const Stream& stream = {});

  /// Acquires the weight, writes its numbers to your own memory as `dequantize_into` does, and
  /// releases it.
  void read(std::size_t weight, const Operand& dst, const std::optional<Operand>& rows = {},
            const Stream& stream = {});

  ResidencyUsage usage() const;

 private:
  friend struct detail::ResidencyAccess;

  std::unique_ptr<residency::State> state_;
};

}  // namespace tonnage
