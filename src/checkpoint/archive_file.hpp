// A file of zip archives, as a save sees it: pieces of bytes that lie back to back.
//
// An entry's CRC goes before its data. Where the file takes any order, the CRCs are taken as the
// data is written, and filled in last. Otherwise they are taken in a pass of their own, first.
//
// A lent entry is copied after the save's call has returned, and no hook sees every write to it. So
// the call takes the entry's CRC, and `complete` compares that with the CRC of the bytes that went
// into the file.
//
// A piece costs the save more memory than a small tensor holds. So a blocking save joins the
// headers and the small entries in pageable memory into **runs**, which it reads from a source.
#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <span>
#include <tonnage/interop/archives.hpp>
#include <tonnage/interop/sizes.hpp>
#include <vector>

#include "checkpoint/snapshot.hpp"
#include "formats/table.hpp"
#include "formats/zip_layout.hpp"
#include "io/checksum.hpp"

namespace tonnage::checkpoint {

class ArchiveFile {
 public:
  struct Piece {
    View bytes;
    Lifetime lifetime;
    /// If it isn't empty, the piece is this range of `runs()`, and `bytes` is only its start.
    detail::ByteRange run{};
  };

  /// Lays the pieces out as they come, since the archives' headers are among them.
  static const formats::Format format;

  /// Waits for the work that is queued on the lent entries.
  ArchiveFile(std::span<const detail::Archive> archives, std::size_t alignment, bool joins_runs);

  /// The headers among the pieces live as long as this object.
  std::vector<Piece> take_pieces() { return std::move(pieces_); }
  /// The bytes of the runs, at their offsets in the file. This object must outlive the result.
  io::SourcePtr runs() const;
  /// The most threads that are worth their buffers. A run's many members took far longer to pickle
  /// than they take to write, so it needs few.
  std::size_t useful_threads() const {
    return std::max<std::size_t>((end_ - run_bytes_ + run_bytes_ / 32) / detail::page_bytes, 1);
  }
  const std::vector<std::size_t>& archive_sizes() const { return sizes_; }

  /// Returns the sink that the pieces go to, which wraps `file`. Call it while they are all alive.
  io::Sink& write_to(io::Sink& file);
  /// Comes after the last piece. Throws StateError if an entry has changed since its CRC was taken.
  void complete();

 private:
  /// A header or a directory.
  struct Text {
    std::uint64_t offset;
    std::string bytes;
  };
  struct Entry {
    Span bytes;
    detail::ByteRange range;
    Text* header;  // Null outside an archive.
    bool is_lent;
    std::optional<std::uint32_t> crc{};
  };
  struct Zip {
    formats::ZipLayout layout;
    std::size_t first_entry;
    std::size_t entry_count;
    Text* directory = nullptr;
  };

  void add(const View& bytes, Lifetime lifetime);
  Text* add(std::string text);
  void take_crcs(bool only_of_lent);
  void put_crcs_in_texts();

  bool joins_runs_;
  /// The members of the runs, each with the offset after its last byte.
  std::vector<std::pair<std::uint64_t, std::span<const std::byte>>> joined_;
  std::uint64_t run_bytes_ = 0;
  std::vector<Piece> pieces_;
  std::deque<Text> texts_;
  std::vector<Entry> entries_;
  std::vector<Zip> zips_;
  std::vector<std::size_t> sizes_;
  std::uint64_t end_ = 0;
  std::optional<io::ChecksumSink> sink_;
};

}  // namespace tonnage::checkpoint
