// The syntax of a safetensors header: JSON text in, entries out.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace tonnage::io {

inline constexpr std::string_view metadata_key = "__metadata__";

/// A tensor as the header states it, not yet checked for sense.
struct HeaderEntry {
  std::string name;
  std::string dtype;
  std::vector<std::size_t> shape;
  std::vector<std::size_t> data_offsets;
};

struct Header {
  std::vector<HeaderEntry> entries;
  std::map<std::string, std::string> metadata;
};

/// Throws FormatError. The messages don't name the file.
Header parse_header(std::string json);

}  // namespace tonnage::io
