// Lays out a zip archive of stored entries, as PyTorch writes them. The entries' data is written by
// many threads, so their CRCs come last.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <vector>

namespace tonnage::formats {

class ZipLayout {
 public:
  /// Where the four bytes of its CRC lie in an entry's header.
  static constexpr std::size_t crc_place = 14;

  /// Each entry's data starts at a multiple of `alignment`. Throws ValueError if that is too large.
  explicit ZipLayout(std::size_t alignment);

  /// The header that goes before the entry's data, with 0 for its CRC.
  std::string add(const std::string& name, std::uint64_t size);
  /// What follows the last entry. Its size doesn't depend on the CRCs, of which there is one for
  /// each entry.
  std::string directory(std::span<const std::uint32_t> crcs) const;

 private:
  struct Entry {
    std::string name;
    std::uint64_t size;
    std::uint64_t header;
  };

  std::size_t alignment_;
  std::deque<Entry> entries_;
  std::uint64_t end_ = 0;
};

}  // namespace tonnage::formats
