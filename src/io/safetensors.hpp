#pragma once

#include "cpu/file.hpp"
#include "io/contents.hpp"

namespace tonnage::io {

/// Reads the header, and checks that its tensors cover the rest of the file exactly. Throws a
/// FormatError that names the file.
Contents read_safetensors(const cpu::File& file);

}  // namespace tonnage::io
