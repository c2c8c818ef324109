#pragma once

#include <span>

#include "formats/listing.hpp"
#include "io/source.hpp"

namespace tonnage::formats {

/// Reads the header, and checks that its tensors cover the rest of the file exactly. Throws
/// FormatError.
Listing read_safetensors(const io::Source& file);

/// Sorts by dtype as safetensors' own writer does, and keeps the order within each dtype.
void order_as_safetensors(std::vector<const TensorInfo*>& tensors);

/// All that comes before the data of these tensors, in a multiple of 8 bytes. Throws ValueError or
/// TypeError for what the format can't hold. Null `metadata` gets no entry.
std::string safetensors_header(std::span<const TensorInfo* const> tensors,
                               const Metadata* metadata);

}  // namespace tonnage::formats
