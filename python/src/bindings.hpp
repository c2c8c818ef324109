// Each adds one part to the module.
#pragma once

#include <tonnage/checkpoint.hpp>

#include "arguments.hpp"
#include "objects.hpp"

namespace tonnage::python {

/// A tuple that only the package's own Python code takes apart.
using Parts = nb::typed<nb::tuple, nb::any, nb::ellipsis>;

void bind_streams(nb::module_& module);
void bind_sources(nb::class_<StorageObject>& type);
void bind_typed_sources(nb::handle type, DType dtype, bool on_gpu);
void bind_storage(nb::class_<StorageObject>& type);
void bind_array(nb::module_& module, nb::class_<ArrayObject>& type);
/// The methods that both classes have.
void bind_shared_methods(nb::class_<StorageObject>& storage, nb::class_<ArrayObject>& array);
void bind_copies(nb::module_& module);
void bind_jobs(nb::module_& module);
void bind_file_objects(nb::module_& module);
void bind_files(nb::module_& module);
/// The fields of a tonnage.TensorInfo.
nb::tuple row_of(const TensorInfo& tensor);
void bind_loads(nb::module_& module, nb::class_<Checkpoint>& type);
void bind_packed(nb::module_& module);
void bind_residency(nb::module_& module);
void bind_archives(nb::module_& module);
void bind_remote(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_sharing(nb::module_& module);
void bind_c_interface(nb::module_& module);

/// A change of a storage's size or memory, whose refusal Python calls a BufferError.
template <class Work>
void changing(const Work& work) {
  try {
    unlocked(work);
  } catch (const StateError& error) {
    throw nb::buffer_error(error.what());
  }
}

}  // namespace tonnage::python
