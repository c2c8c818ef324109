// Hands a Storage's or an Array's memory to other libraries.
#pragma once

#include "interpreter.hpp"

namespace tonnage::python {

/// The buffer protocol, for either class.
const PyType_Slot* buffer_slots();

nb::object export_dlpack(nb::handle self, nb::handle stream, nb::handle max_version,
                         nb::handle dl_device, nb::handle copy);
std::pair<int, int> dlpack_device(nb::handle self);
nb::typed<nb::dict, nb::str, nb::any> cuda_array_interface(nb::handle self);

}  // namespace tonnage::python
