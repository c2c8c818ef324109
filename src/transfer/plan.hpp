// Decides how a copy runs. Nothing here touches memory or a GPU.
#pragma once

#include <cstddef>
#include <tonnage/span.hpp>

namespace tonnage::transfer {

enum class Route {
  nothing,
  host,     // Worker threads convert.
  memmove,  // Overlapping host ranges.
  direct,   // One copy by the GPU's copy engine or its driver.
  kernel,   // One kernel, which reaches pinned memory over the link.
  small,    // The calling thread converts through a temporary, beside a direct copy.
  staged,   // The pipeline.
  bounce,   // Piece by piece through device memory: an overlap, or reshaping between two GPUs.
};

/// What the plan needs to know of one side.
struct Endpoint {
  DType dtype;
  Device device;
  bool contiguous = true;
};

enum class Overlap { none, partial, same_elements };

struct Request {
  Endpoint dst;
  Endpoint src;
  std::size_t size;
  bool has_stream;
  std::size_t threads;
  Overlap overlap = Overlap::none;
  bool in_batch = false;
};

/// Throws ValueError if the sizes differ or `dst` is read-only.
Request describe(const Span& dst, const Span& src, bool has_stream);

/// Throws ValueError if ranges of two dtypes overlap.
Route plan_copy(const Request& request);

/// The dtype in which staged data crosses the link: the narrower one. Between equals the GPU
/// converts, which spares the host's cores.
constexpr DType link_dtype(DType on_host, DType on_gpu) {
  return element_size(on_gpu) < element_size(on_host) ? on_gpu : on_host;
}

}  // namespace tonnage::transfer
