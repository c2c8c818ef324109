// The syntax of a safetensors header: JSON text in, entries out.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/listing.hpp"
#include "io/source.hpp"

namespace tonnage::formats {

inline constexpr std::string_view metadata_key = "__metadata__";

/// A tensor as the header states it, not yet checked for sense.
struct HeaderEntry {
  std::string name;
  std::string dtype;
  std::vector<std::size_t> shape;
  std::vector<std::size_t> data_offsets;
};

/// Parses a range of a file, gives each entry to `take` as soon as it is whole, and returns a
/// listing of the metadata alone. Throws FormatError. The messages don't name the file.
Listing parse_header(const io::Source& file, std::uint64_t offset, std::size_t bytes,
                     const std::function<void(HeaderEntry)>& take);

}  // namespace tonnage::formats
