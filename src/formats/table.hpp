// The formats, one row each. A format parses a source into a listing of names, places and metadata,
// and lays tensors out for a new file. It reads and writes no tensor.
#pragma once

#include <string_view>

#include "formats/listing.hpp"
#include "io/source.hpp"

namespace tonnage::formats {

struct Format {
  /// Whether a file with these first bytes has this format.
  bool (*starts)(std::string_view start) = nullptr;
  /// Throws a FormatError, which needn't name the file.
  Listing (*read)(const io::Source& file) = nullptr;
  /// A file that starts like no format, but has one of these endings, gets this format's error.
  std::string_view endings;
  /// Null if no save writes the format. Null `metadata` gets no entry. Throws ValueError or
  /// TypeError for tensors that the format can't hold.
  FileLayout (*lay_out)(std::vector<const TensorInfo*> tensors, const Metadata* metadata) = nullptr;
};

/// Safetensors, which is also the only format whose files can be shards.
const Format& default_format();
/// The format that a save writes under this name. Null if no such format has its ending.
const Format* format_to_write(std::string_view name);

/// A file that starts like none is taken for safetensors, whose reader says what it is instead.
const Format& format_of(const io::Source& file);

/// Throws a FormatError that names the file.
Listing read_listing(const io::Source& file);

}  // namespace tonnage::formats
