// The directory of a zip archive, as PyTorch's files and .npz are.
//
// The engine reads entries where they lie, so it needs their offsets. Of the usual libraries only
// minizip gives those, and Debian 12's misreads the fields of zip64, which every large model has.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "transfer/checksum.hpp"
#include "transfer/inflate.hpp"

namespace tonnage::formats {

bool starts_as_zip(std::string_view start);

struct ZipEntry {
  bool is_stored() const { return range.begin < transfer::first_inflated_offset; }

  std::string name;
  /// In the file, or else the range of one of the archive's deflated entries.
  os::ByteRange range;
  std::uint32_t crc;
};

/// Its calls throw FormatError.
class Zip {
 public:
  /// `file` must outlive the archive. The directory must agree with the records at the file's end
  /// and with the entries' own headers, and no entries may overlap.
  explicit Zip(const os::File& file);

  const os::File& file() const { return file_; }
  /// In the directory's order, without folders.
  const std::vector<ZipEntry>& entries() const { return entries_; }
  const std::vector<transfer::Deflated>& deflated() const { return deflated_; }

  /// Some bytes of an entry. One that is deflated is checked if they are its last.
  std::string read(const ZipEntry& entry, std::uint64_t offset, std::size_t bytes) const;
  /// Reads all of an entry, and checks its CRC.
  void check(const ZipEntry& entry) const;

 private:
  transfer::Inflater inflater_of(const ZipEntry& entry) const;

  const os::File& file_;
  std::vector<ZipEntry> entries_;
  std::vector<transfer::Deflated> deflated_;
};

}  // namespace tonnage::formats
