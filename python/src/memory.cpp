// The pools and regions.
#include <tonnage/interop/malloc_pages.hpp>
#include <tonnage/interop/process.hpp>
#include <tonnage/interop/tenant.hpp>
#include <tonnage/region.hpp>

#include "bindings.hpp"
#include "file_options.hpp"

namespace tonnage::python {
namespace {

template <class Work>
auto with_pool(nb::handle device, const Work& work) {
  const Device chosen = to_device(device);
  return unlocked([&] { return work(*default_pool(chosen)); });
}

nb::object from_usage(const PoolUsage& usage) {
  return helper("tonnage._memory", "MemoryUsage")(
      usage.live_bytes, usage.reserved_bytes, usage.peak_reserved_bytes, usage.maps, usage.unmaps);
}

struct RegionObject {
  std::shared_ptr<Region> region;
};

void make_region(RegionObject* self, nb::handle device) {
  const Device gpu = to_gpu(device);
  new (self) RegionObject{unlocked([&] { return Region::create(gpu); })};
}

void bind_regions(nb::module_& module) {
  using Self = const RegionObject&;
  nb::class_<RegionObject>(
      module, "Region", nb::is_weak_referenceable(), nb::dynamic_attr(),
      R"(GPU memory that can be given back for a while, and returns at the same addresses.

Within `with region:`, the thread's new arrays on that GPU lie in it. While it sleeps, Tonnage's
calls refuse them with a RuntimeError, or a resize or a share with a BufferError. Other code
must not touch them.)")
      .def("__init__", make_region, "device"_a.none() = "cuda")
      .def("__enter__",
           [](const Instance<RegionObject>& self) {
             self.held().region->enter();
             return self;
           })
      .def("__exit__", [](Self self, const nb::args& /*details*/) { self.region->leave(); })
      .def_prop_ro(
          "device", [](Self self) { return self.region->device(); }, R"(Such as "cuda:0".)")
      .def_prop_ro(
          "is_asleep", [](Self self) { return self.region->is_asleep(); },
          "Whether it has slept, and not been woken since.")
      .def(
          "memory_usage",
          [](Self self) { return from_usage(unlocked([&] { return self.region->usage(); })); },
          nb::sig("def memory_usage(self) -> tonnage._memory.MemoryUsage"),
          "Its figures, which `tonnage.memory_usage` leaves out. Asleep, it reserves nothing.")
      .def(
          "sleep",
          [](Self self, nb::handle keep) {
            unlocked([&, keeps = is_true(keep)] { self.region->sleep(keeps); });
          },
          "keep"_a.none() = true, nb::sig("def sleep(self, keep: bool = True) -> None"),
          R"(Waits for the GPU's work, and releases the region's memory.

With `keep`, the contents go to the host. Without, they are arbitrary after `wake`. After an
OutOfMemoryError nothing has changed, and the call can be tried again.)")
      .def(
          "wake", [](Self self) { unlocked([&] { self.region->wake(); }); },
          R"(Brings the memory back, and frees the host's copy.

After an OutOfMemoryError nothing has changed, and the call can be tried again.)")
      .def("__repr__", [](Self self) {
        return "<tonnage.Region on " + self.region->device().name() +
               (self.region->is_asleep() ? ", asleep>" : ", awake>");
      });
}

}  // namespace

void bind_memory(nb::module_& module) {
  bind_regions(module);
  module.def(
      "device_count", cuda_device_count, nb::call_guard<Unlocked>(),
      "The number of GPUs that can be used: 0 without a driver, or in a build without CUDA.");
  module.def(
      "_pool_usage",
      [](nb::handle device) {
        return from_usage(with_pool(device, [](Pool& pool) { return pool.usage(); }));
      },
      nb::sig("def _pool_usage(device: object, /) -> tonnage._memory.MemoryUsage"));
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
