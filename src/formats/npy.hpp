#pragma once

#include "formats/listing.hpp"
#include "io/source.hpp"

namespace tonnage::formats {

inline constexpr std::string_view npy_magic = "\x93NUMPY";

/// Lists the one array of a file, or of an archive's entry, under the name `tensor`. Throws
/// FormatError, also for a header of more than `header_limit` bytes.
Listing read_npy_as(const io::Source& file, const std::string& tensor, std::size_t header_limit);
/// The same, under the stem of the file's name.
Listing read_npy(const io::Source& file);

/// The header is a multiple of 64 bytes. Throws ValueError unless there is one tensor, and
/// TypeError for a dtype that NumPy lacks.
FileLayout lay_out_npy(std::vector<const TensorInfo*> tensors, const Metadata* metadata);

}  // namespace tonnage::formats
