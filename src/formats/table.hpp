// The formats that open, each told by its content. A format only parses: it turns a file into a
// listing of names, places and metadata, and reads no tensor.
#pragma once

#include <string_view>

#include "formats/listing.hpp"
#include "io/source.hpp"

namespace tonnage::formats {

struct Format {
  /// Whether a file with these first bytes has this format.
  bool (*starts)(std::string_view start);
  /// Throws a FormatError, which needn't name the file.
  Listing (*read)(const io::Source& file);
  /// A file that starts like no format, but has one of these endings, gets this format's error.
  std::string_view endings;
  /// Whether a save can write it.
  bool is_writable;
};

/// A file that starts like none is taken for safetensors, whose reader says what it is instead.
const Format& format_of(const io::Source& file);

/// Throws a FormatError that names the file.
Listing read_listing(const io::Source& file);

}  // namespace tonnage::formats
