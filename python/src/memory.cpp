// The pools.
#include <tonnage/pool.hpp>

#include "arguments.hpp"
#include "bindings.hpp"

namespace tonnage::python {
namespace {

template <class Work>
auto with_pool(nb::handle device, const Work& work) {
  const Device chosen = to_device(device);
  return unlocked([&] { return work(*default_pool(chosen)); });
}

}  // namespace

void bind_memory(nb::module_& module) {
  module.def(
      "device_count", [] { return unlocked(cuda_device_count); },
      "The number of GPUs that can be used: 0 without a driver, or in a build without CUDA.");
  module.def("_pool_usage", [](nb::handle device) {
    const PoolUsage usage = with_pool(device, [](Pool& pool) { return pool.usage(); });
    return Parts(nb::make_tuple(usage.live_bytes, usage.reserved_bytes, usage.peak_reserved_bytes,
                                usage.maps, usage.unmaps));
  });
  module.def(
      "set_memory_limit",
      [](nb::handle device, nb::handle nbytes) {
        const auto limit =
            nbytes.is_none() ? std::nullopt : std::optional(to_size(nbytes, "a limit"));
        with_pool(device, [&](Pool& pool) { pool.set_limit(limit); });
      },
      "device"_a, "nbytes"_a.none(),
      R"(Sets the most that a device's pool may hold, in use or not. None removes the limit.

A limit below what it holds only stops it from taking more: `trim` gives memory back.)");
  module.def(
      "trim", [](nb::handle device) { with_pool(device, [](Pool& pool) { pool.trim(); }); },
      "device"_a, "Gives a pool's unused memory back to the system. It may wait for queued work.");
}

}  // namespace tonnage::python
