// The pools and regions.
#include <tonnage/interop/malloc_pages.hpp>
#include <tonnage/interop/process.hpp>
#include <tonnage/interop/tenant.hpp>
#include <tonnage/region.hpp>

#include "arguments.hpp"
#include "bindings.hpp"

namespace tonnage::python {
namespace {

template <class Work>
auto with_pool(nb::handle device, const Work& work) {
  const Device chosen = to_device(device);
  return unlocked([&] { return work(*default_pool(chosen)); });
}

Parts parts_of(const PoolUsage& usage) {
  return nb::make_tuple(usage.live_bytes, usage.reserved_bytes, usage.peak_reserved_bytes,
                        usage.maps, usage.unmaps);
}

struct RegionObject {
  std::shared_ptr<Region> region;
};

void bind_regions(nb::module_& module) {
  using Self = const RegionObject&;
  nb::class_<RegionObject>(module, "_Region", nb::is_final())
      .def(
          "__init__",
          [](RegionObject* self, nb::handle device) {
            const Device gpu = to_gpu(device);
            new (self) RegionObject{unlocked([&] { return Region::create(gpu); })};
          },
          "device"_a.none())
      .def("device", [](Self self) { return to_text(self.region->device().name()); })
      .def("usage",
           [](Self self) { return parts_of(unlocked([&] { return self.region->usage(); })); })
      .def("is_asleep", [](Self self) { return self.region->is_asleep(); })
      .def("sleep", [](Self self, bool keep) { unlocked([&] { self.region->sleep(keep); }); })
      .def("wake", [](Self self) { unlocked([&] { self.region->wake(); }); })
      .def("enter", [](Self self) { self.region->enter(); })
      .def("leave", [](Self self) { self.region->leave(); });
}

}  // namespace

void bind_memory(nb::module_& module) {
  bind_regions(module);
  module.def(
      "device_count", [] { return unlocked(cuda_device_count); },
      "The number of GPUs that can be used: 0 without a driver, or in a build without CUDA.");
  module.def("_pool_usage", [](nb::handle device) {
    return parts_of(with_pool(device, [](Pool& pool) { return pool.usage(); }));
  });
  module.def(
      "set_memory_limit",
      [](nb::handle device, nb::handle nbytes) {
        const auto limit = unless_none(nbytes, to_bytes, "a limit");
        with_pool(device, [&](Pool& pool) { pool.set_limit(limit); });
      },
      "device"_a, "nbytes"_a.none(),
      R"(Sets the most that a device's pool may hold, in use or not. None removes the limit.

A limit below what it holds only stops it from taking more: `trim` gives memory back.)");
  module.def(
      "trim",
      [](nb::handle device) {
        with_pool(device, [](Pool& pool) { detail::trim_pools(pool.device()); });
      },
      "device"_a,
      "Gives the unused memory of a device's pool and regions back. It may wait for queued work.");
  module.def(
      "_choose_stream_for_regions",
      [](int device, nb::handle stream) {
        detail::tenant::choose_stream_for_regions(device, unless_none(stream, to_pointer));
      },
      "device"_a, "stream"_a.none());
  module.def("_use_huge_pages", [](const nb::iterable& addresses_and_sizes) {
    std::vector<Span> blocks;
    for (const nb::handle block : addresses_and_sizes) {
      blocks.emplace_back(to_pointer(block[0]), to_size(block[1], "a size"), DType::uint8);
    }
    unlocked([&] { detail::use_huge_pages(blocks); });
  });
  module.def("_count_freed_bytes",
             [](std::size_t bytes) { unlocked([&] { detail::count_freed_bytes(bytes); }); });
  module.def("_spare_host_bytes", detail::spare_host_bytes);
  module.def("_open_to_tenants_gpus", [](nb::handle device) {
    with_pool(device, [](Pool& pool) { detail::open_to_tenants_gpus(pool.device()); });
  });
}

}  // namespace tonnage::python
