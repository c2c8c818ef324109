#pragma once

#include <vector>

#include "formats/listing.hpp"
#include "io/source.hpp"

namespace tonnage::formats {

/// Reads the header, and checks that its tensors cover the rest of the file exactly. Throws
/// FormatError.
Listing read_safetensors(const io::Source& file);

/// Sorts by dtype as safetensors' own writer does, and keeps the order within each dtype. The
/// header is a multiple of 8 bytes.
FileLayout lay_out_safetensors(std::vector<const TensorInfo*> tensors, const Metadata* metadata);

}  // namespace tonnage::formats
