// A file of zip archives, as a save sees it: pieces of bytes that lie back to back.
//
// A lent entry is copied after the save's call has returned, and no hook sees every write to it. So
// the call takes the entry's CRC, and `finish` compares that with the CRC of the bytes that went
// into the file, which the archive needs anyway.
#pragma once

#include <deque>
#include <mutex>
#include <span>
#include <tonnage/interop/archives.hpp>
#include <vector>

#include "checkpoint/snapshot.hpp"
#include "formats/zip_layout.hpp"
#include "os/new_file.hpp"

namespace tonnage::checkpoint {

class ArchiveFile {
 public:
  struct Piece {
    View bytes;
    Lifetime lifetime;
  };

  /// Waits for the work that is queued on the lent entries.
  ArchiveFile(std::span<const detail::Archive> archives, std::size_t alignment);

  /// The headers among them live as long as this.
  std::vector<Piece> take_pieces() { return std::move(pieces_); }
  const std::vector<std::size_t>& archive_sizes() const { return sizes_; }

  /// Hears of each part of a piece, while it is in the writing thread's cache.
  void note_written(std::uint64_t offset, std::span<const std::byte> bytes);
  /// Writes the CRCs, once all pieces have been written. Throws StateError if a lent entry has
  /// changed.
  void finish(const os::NewFile& file);

 private:
  struct Placed {
    std::uint64_t header;
    std::uint64_t begin;
    std::uint64_t end;
  };
  struct Zip {
    formats::ZipLayout layout;
    std::vector<Placed> entries{};
  };
  struct Checked {
    std::uint64_t offset;
    std::size_t size;
    std::uint32_t crc;
  };

  /// The CRC of a range of the file, from parts that are sorted and that cover it.
  static std::uint32_t crc_of(const std::vector<Checked>& parts, std::uint64_t begin,
                              std::uint64_t end);

  void take_crcs_of_lent();
  void check_lent() const;
  void add(const View& bytes, Lifetime lifetime);
  void add(std::string text);

  std::vector<Piece> pieces_;
  std::deque<std::string> texts_;
  std::vector<Zip> zips_;
  std::vector<std::size_t> sizes_;
  std::uint64_t end_ = 0;
  std::mutex mutex_;
  std::vector<Checked> checked_;
  std::vector<Placed> lent_;
  /// The lent entries' parts, as they were at the call.
  std::vector<Checked> expected_;
};

}  // namespace tonnage::checkpoint
