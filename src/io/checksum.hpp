// Checks the CRCs of an archive's stored entries, and takes those of a new archive's.
//
// Threads read an entry's pieces in any order. Each takes its piece's CRC while the bytes are in
// its cache, and the end of the job combines those, and reads only what they leave uncovered.
//
// A slice costs only its own bytes. But reads add up across jobs, and the job that brings them to
// the size of the entry's array checks the whole entry. A sound entry isn't checked again.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "io/sink.hpp"
#include "io/source.hpp"

namespace tonnage::io {

struct StoredEntry {
  std::string name;
  ByteRange range;
  std::uint32_t crc;
  /// A load checks the entry once this many of its bytes have been read.
  std::uint64_t due_bytes = 0;
  // Jobs share these two, and access them atomically.
  std::uint64_t bytes_read = 0;
  bool is_sound = false;
};

/// The stored entries of one file that have CRCs.
struct StoredEntries {
  std::vector<StoredEntry> with_tensors{};
  /// Those that say what the tensors are, such as a pickle.
  std::vector<StoredEntry> descriptions{};
  /// Whether the format's own tool checks the CRCs when it loads.
  bool are_checked_by_loads = false;
};

/// The CRCs of pieces of a file, which come in any order and may overlap.
class PieceCrcs {
 public:
  /// Safe from any thread.
  void add(const std::byte* data, ByteRange range);
  /// The CRC of a range, from whose start a chain of pieces leads to its end.
  std::uint32_t crc_of(ByteRange range) const;
  /// Reads from `file` what no piece covers, and throws FormatError if an entry is damaged.
  void check(const Source& file, std::span<StoredEntry* const> entries);

 private:
  struct Piece {
    std::uint64_t end;
    std::uint32_t crc;
  };

  void read_gaps(const Source& file, std::span<StoredEntry* const> entries);

  std::mutex mutex_;
  std::map<std::uint64_t, Piece> pieces_;  // By their first bytes.
};

/// Reads and checks one entry. Throws a FormatError that names the file and the entry.
void check_entry(const Source& file, StoredEntry entry);

/// The same bytes as `file`, which must outlive the result. A job's `finish` checks the entries.
SourcePtr checked(const Source& file, StoredEntries entries);

/// Takes the CRCs of some ranges of a file as they are written. The threads may write in any order,
/// and nothing is read back.
class ChecksumSink final : public Sink {
 public:
  /// `sink` must outlive this. The ranges are in order, and each of their bytes is written once.
  ChecksumSink(Sink& sink, std::vector<detail::ByteRange> ranges)
      : sink_(sink), ranges_(std::move(ranges)) {}

  bool takes_any_order() const override { return sink_.takes_any_order(); }
  bool is_seen_at_once() const override { return sink_.is_seen_at_once(); }
  bool is_as_fast_as_memory() const override { return sink_.is_as_fast_as_memory(); }
  void write(std::uint64_t offset, std::string_view bytes) override;
  void fill(std::uint64_t offset, std::size_t size, const Filler& filler) override;
  void finish() override { sink_.finish(); }

  /// The CRC of each range, once all of them are written.
  std::vector<std::uint32_t> crcs() const;

 private:
  void take_crcs(std::uint64_t offset, const void* data, std::size_t size);

  Sink& sink_;
  std::vector<detail::ByteRange> ranges_;
  PieceCrcs pieces_;
};

}  // namespace tonnage::io
