#pragma once

#include <span>

#include "cpu/file.hpp"
#include "io/contents.hpp"

namespace tonnage::io {

/// Reads the header, and checks that its tensors cover the rest of the file exactly. Throws a
/// FormatError that names the file.
Listing read_safetensors(const cpu::File& file);

/// All that comes before the data of these tensors, in a multiple of 8 bytes. Throws ValueError or
/// TypeError for what the format can't hold.
std::string safetensors_header(std::span<const TensorInfo* const> tensors,
                               const Metadata& metadata);

}  // namespace tonnage::io
