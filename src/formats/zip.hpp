// The directory of a zip archive, as PyTorch's files and .npz are.
//
// The engine reads entries where they lie, so it needs their offsets. Of the usual libraries only
// minizip gives those, and Debian 12's misreads the fields of zip64, which every large model has.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "io/checksum.hpp"
#include "io/source.hpp"

namespace tonnage::formats {

bool starts_as_zip(std::string_view start);

struct ZipEntry {
  bool is_stored() const { return source == 0; }

  std::string name;
  /// The number of its source among the archive's, and its range in that source.
  std::size_t source;
  io::ByteRange range;
  std::uint32_t crc;
};

/// Its calls throw FormatError.
class Zip {
 public:
  /// `file` must outlive the archive. The directory must agree with the records at the file's end
  /// and with the entries' own headers, and no entries may overlap.
  explicit Zip(const io::Source& file);

  const io::Source& file() const { return file_; }
  /// In the directory's order, without folders.
  const std::vector<ZipEntry>& entries() const { return entries_; }
  bool has_deflated() const { return !inflated_.empty(); }
  /// The file, in which jobs check the `stored` entries, and then each deflated entry. The file
  /// must outlive them.
  std::vector<io::SourcePtr> sources(io::StoredEntries stored) const;

  /// An entry's bytes, which the archive must outlive. One that is deflated is checked by a read
  /// that reaches its end.
  io::SourcePtr open(const ZipEntry& entry) const;
  /// Reads all of an entry, and checks its CRC.
  void check(const ZipEntry& entry) const;

 private:
  const io::Source& file_;
  /// The same bytes, with those at the start of each entry at hand.
  io::SourcePtr starts_;
  std::vector<ZipEntry> entries_;
  std::vector<io::SourcePtr> inflated_;
};

}  // namespace tonnage::formats
