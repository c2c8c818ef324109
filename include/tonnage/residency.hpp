#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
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
  /// Set for a matrix of an expert, which a router chooses for some tokens only. It is fetched when
  /// it is chosen, and stays while it is among the most recently used. A pass goes through the
  /// layers in the order of these numbers.
  std::optional<std::size_t> expert_layer{};
  /// Set for an embedding table. A `read` of some of its rows then fetches only those, and waits
  /// for the indices. The least budget leaves it out.
  bool is_table = false;
  /// False exempts it from the option `compress`.
  bool may_compress = true;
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
  /// Keeps those of them that are bfloat16 as `tonnage::compress` gives them, if the budget has
  /// room to decode them.
  bool compress = true;
};

/// The sizes are in bytes of weights.
struct ResidencyUsage {
  /// Chosen to stay on the device.
  std::size_t resident_bytes = 0;
  /// The most that were on the device at once, stored and decoded.
  std::size_t peak_bytes = 0;
  /// All that have crossed to the device so far, as small as they crossed.
  std::size_t fetched_bytes = 0;
  /// In pinned memory on the host.
  std::size_t pinned_bytes = 0;
  /// The uses of experts' matrices that needed no fetch, and those that did.
  std::size_t expert_hits = 0;
  std::size_t expert_misses = 0;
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

  /// Starts to fetch the experts that a router has chosen, all of one layer, before they are
  /// acquired in that order. If those are nearly all, it fetches the next layers' ahead too.
  void expect(std::span<const std::size_t> chosen, const Stream& stream = {});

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
