#include "arguments.hpp"
#include "bindings.hpp"
#include "exports.hpp"

// NOLINTNEXTLINE(*-avoid-c-arrays,*-unnecessary-value-param)
NB_MODULE(_core, module) {
  using namespace tonnage::python;
  // Storages may be alive at exit, in other libraries' globals for instance.
  nb::set_leak_warnings(false);
  module.doc() = "The compiled part of tonnage. Import its names from there.";
  module.attr("__version__") = tn_version();

  from_dtype({});  // It runs Python code to fill its table and `peers`, so threads must not race.

  bind_errors(module);
  bind_streams(module);
  auto storage = bind_storage_classes(module);
  nb::class_<ArrayObject> array(module, "Array", nb::type_slots(buffer_slots()), nb::is_final(),
                                nb::is_weak_referenceable(),
                                R"(A view of a whole Storage, with a shape.

It is row-major, unless `strides`, in bytes, put its axes in another dense order.)");
  bind_shared_methods(storage, array);
  bind_storage(storage);
  bind_array(module, array);
  bind_copies(module);
  bind_jobs(module);
  bind_file_objects(module);
  bind_files(module);
  bind_packed(module);
  bind_residency(module);
  bind_archives(module);
  bind_remote(module);
  bind_memory(module);
  bind_sharing(module);
  bind_c_interface(module);
}
