// The pools, and shared memory.
#include <tonnage/pool.hpp>

#include "arguments.hpp"
#include "bindings.hpp"
#include "storage/sharing.hpp"

namespace tonnage::python {
namespace {

template <class Work>
auto with_pool(nb::handle device, const Work& work) {
  const Device chosen = to_device(device);
  return unlocked([&] { return work(*default_pool(chosen)); });
}

using Parts = nb::typed<nb::tuple, nb::any, nb::ellipsis>;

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

  module.def("_shared_range", [](const StorageObject& storage) {
    const detail::SharedRange range = unlocked([&] { return detail::shared_range(storage.get()); });
    return Parts(nb::make_tuple(range.descriptor, range.name, to_text(range.gpu),
                                range.mapped_offset, range.mapped_bytes, range.offset));
  });
  module.def("_open_shared", [](int descriptor, std::uint64_t name, nb::handle gpu,
                                std::uint64_t mapped_offset, std::size_t mapped_bytes,
                                std::size_t offset, std::size_t size, nb::handle dtype) {
    const detail::SharedRange range{descriptor,    name,         from_text(gpu, "a GPU's UUID"),
                                    mapped_offset, mapped_bytes, offset};
    const DType chosen = to_dtype(dtype);
    return wrap(unlocked([&] { return detail::open_shared(range, size, chosen); }));
  });
}

}  // namespace tonnage::python
