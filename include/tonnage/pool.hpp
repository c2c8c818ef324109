#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <tonnage/allocator.hpp>
#include <tonnage/export.hpp>

namespace tonnage {

struct PoolOptions {
  /// The most memory that the pool may hold, in use or not.
  std::optional<std::size_t> limit{};
  /// Unused memory beyond this goes back to the system: at once on the host, and from a pinned
  /// pool when it next needs more.
  std::size_t max_cached_bytes = std::size_t{1} << 30;
};

struct PoolUsage {
  /// In blocks, with their rounding, and in freed ones that a graph or other streams still hold.
  std::size_t live_bytes;
  std::size_t reserved_bytes;
  std::size_t peak_reserved_bytes;
  /// The times that it took memory from the system, and gave some back.
  std::size_t maps;
  std::size_t unmaps;
};

/// A stream-ordered allocator that keeps freed memory for reuse. It reports a lack of memory only
/// after it has waited for queued work, taken other streams' caches, moved its free pages,
/// trimmed the GPU's other pools and asked the callback.
class TONNAGE_API Pool : public Allocator {
 public:
  /// Its memory goes back to the system once the last handle is gone and queued work is done.
  static std::shared_ptr<Pool> create(Device device, const PoolOptions& options = {});

  virtual PoolUsage usage() const = 0;

  /// A limit below what the pool holds only stops it from taking more; `trim` gives memory back.
  virtual void set_limit(std::optional<std::size_t> bytes) = 0;
  virtual std::optional<std::size_t> limit() const = 0;

  /// Called with the request's size and no lock held. True means that it freed something, and the
  /// pool tries again. A lack of memory within the callback doesn't call it again.
  virtual void set_out_of_memory_callback(std::function<bool(std::size_t)> callback) = 0;

  /// A view of a GPU's pool for graphs that share their memory: a block that one capture has freed
  /// serves later captures on the same stream. So the graphs must never run at the same time, and
  /// one may overwrite what another has left. The memory returns to this pool once the view and
  /// the graphs are gone.
  virtual std::shared_ptr<Pool> for_graphs() = 0;
};

/// The device's own pool, whether or not `set_default_allocator` has replaced it.
TONNAGE_API std::shared_ptr<Pool> default_pool(Device device);

}  // namespace tonnage
