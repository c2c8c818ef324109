#pragma once

#include "formats/listing.hpp"
#include "io/source.hpp"

namespace tonnage::formats {

inline constexpr std::string_view npy_magic = "\x93NUMPY";

/// A .npy file, or an entry of an archive.
struct NpyBytes {
  std::uint64_t size;
  std::size_t max_header_bytes;
  std::function<std::string(std::uint64_t offset, std::size_t bytes)> read;
};

/// Lists the one array under the name `tensor`. Throws FormatError.
Listing read_npy_bytes(const NpyBytes& bytes, const std::string& tensor);
/// The same, under the stem of the file's name.
Listing read_npy(const io::Source& file);

/// The header is a multiple of 64 bytes. Throws ValueError unless there is one tensor, and
/// TypeError for a dtype that NumPy lacks.
FileLayout lay_out_npy(std::vector<const TensorInfo*> tensors, const Metadata* metadata);

}  // namespace tonnage::formats
