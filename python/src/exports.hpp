// Hands a Storage's or an Array's memory to other libraries.
#pragma once

#include "interpreter.hpp"

namespace tonnage::python {

/// The buffer protocol, for either class.
const PyType_Slot* buffer_slots();

nb::object export_dlpack(nb::handle self, nb::handle stream, nb::handle max_version,
                         nb::handle dl_device, nb::handle copy);
nb::tuple dlpack_device(nb::handle self);
nb::dict cuda_array_interface(nb::handle self);

}  // namespace tonnage::python
