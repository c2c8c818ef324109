// Keeps the values that a save's sources had at the moment of its call.
//
// A copy on the source's own GPU takes a fiftieth of the time that one across the link does, so
// that is the first choice, and the host the second. What fits neither budget must be written to
// the file before its source may change. So is what a file in memory takes as fast as the host
// would.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <tonnage/storage.hpp>
#include <vector>

#include "core/elements.hpp"
#include "memory/block.hpp"
#include "transfer/context.hpp"
#include "transfer/job.hpp"

namespace tonnage::checkpoint {

/// One for each of a save's tensors. Those that a step doesn't concern are empty.
using SavedElements = std::vector<std::optional<detail::Elements>>;

/// How long a source stays as it is.
enum class Lifetime {
  of_the_call,
  lent,  // Until the job says that it has copied it.
  of_the_job,
};

struct SnapshotBudget {
  std::size_t in_all = SIZE_MAX;
  std::size_t host = 0;
  /// By the GPU's index.
  std::map<int, std::size_t> gpus{};
  /// Whether the call may as well write to the file what it would copy to the host.
  bool prefers_file = false;
};

struct SnapshotSource {
  std::size_t bytes;
  Device device;
  Lifetime lifetime;
};

enum class CopyPlace { none, gpu, host };

/// A pure function. The sources that the call must wait for get the budgets first.
std::vector<CopyPlace> plan_snapshot(std::span<const SnapshotSource> sources,
                                     SnapshotBudget budget);

class Snapshot {
 public:
  /// Makes the copies on the GPUs, and those of the sources that last only for the call.
  /// `order` is empty, or lists the sources in the only order in which they can be written.
  Snapshot(SavedElements sources, std::vector<Lifetime> lifetimes, std::vector<std::size_t> order,
           SnapshotBudget budget, const Stream& stream);

  /// Makes the other copies.
  void copy_lent(const transfer::Context& context);
  /// The sources that are lent are ready on their GPUs' legacy streams.
  transfer::Preparation prepare_for_lent() const;

  /// Gives up the sources that have that lifetime, and all that must be written before them. A copy
  /// lasts as long as the job.
  SavedElements take(Lifetime lifetime);

 private:
  std::vector<CopyPlace> plan(const SnapshotBudget& budget) const;
  /// Returns a GPU that lacks the memory after all.
  std::optional<Device> allocate_on_gpus(transfer::Batch& batch);
  void add_host_copies(Lifetime lifetime, transfer::Batch& batch);
  void add_copy(std::size_t source, const Span& copy, transfer::Batch& batch);

  SavedElements elements_;
  std::vector<Lifetime> lifetimes_;
  std::vector<std::size_t> order_;
  std::vector<CopyPlace> places_;
  std::vector<Storage> on_host_;
  std::map<int, memory::Block> on_gpus_;
};

}  // namespace tonnage::checkpoint
