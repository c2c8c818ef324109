#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <tonnage/checkpoint.hpp>
#include <tonnage/export.hpp>
#include <vector>

namespace tonnage {

/// A whole tensor to load, by its index in `Checkpoint::tensors()`, and the dtype that it becomes.
struct LoadRequest {
  std::size_t tensor = 0;
  DType dtype{};
};

/// Gives a new destination for each request: on the loader's device, with the request's dtype and
/// the tensor's shape or size. It runs on the calling thread, and may queue work on the loader's
/// stream. The caller keeps the memory of a Span, or of a View without a storage, alive.
using Allocate = std::function<std::vector<Operand>(std::span<const LoadRequest> requests)>;

struct LoaderOptions {
  // These five are as in LoadOptions. `take` reports no progress.
  Device device = Device::cpu();
  Stream stream{};
  Progress progress{};
  OverflowHandler on_overflow{};
  bool direct_io = false;
  /// Hears, within `take`, of requests that were read ahead in vain. Their memory may be freed.
  std::function<void(std::span<const LoadRequest> requests)> on_dropped{};
};

/// Loads tensors into memory that the caller allocates as the load goes, so that the first bytes
/// move while the later tensors are still being allocated. It is for one thread at a time, and a
/// forked child can't go on with it.
///
/// After `load`, and after any error, nothing writes to the memory any more, and further calls
/// throw StateError.
class TONNAGE_API Loader {
 public:
  /// Reads and allocates nothing yet. Throws IndexError for a tensor that the checkpoint lacks.
  Loader(const Checkpoint& checkpoint, std::vector<LoadRequest> requests, Allocate allocate,
         LoaderOptions options = {});
  Loader(Loader&& other) noexcept;
  Loader& operator=(Loader&& other) noexcept;
  /// Stops reading ahead, and waits until nothing writes to the memory.
  ~Loader();

  /// Loads all the requests.
  void load();

  /// Loads one request, by its index. Any order will do, and a request that is taken again gets a
  /// new destination. While calls follow the order of the requests or that of the tensors' names,
  /// and skip few, the loader reads ahead by at most 256 MiB or one tensor.
  void take(std::size_t request);

 private:
  struct State;

  std::unique_ptr<State> take_state();

  std::unique_ptr<State> state_;
};

}  // namespace tonnage
