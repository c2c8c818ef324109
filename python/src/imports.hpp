// Other libraries' arrays, by the buffer protocol, DLPack or the CUDA array interface.
#pragma once

#include "elements.hpp"

namespace tonnage::python {

/// Throws TypeError if the object has none of them.
Elements import_array(nb::handle object, Access access);

/// The bytes of any contiguous buffer.
Elements bytes_of(nb::handle object);

}  // namespace tonnage::python
