// Checks the CRCs of an archive's stored entries.
//
// Threads read an entry's pieces in any order. Each takes its piece's CRC while the bytes are in
// its cache, and the end of the job combines those, and reads only what they leave uncovered.
//
// A slice costs only its own bytes. But reads add up across jobs, and the job that brings them to
// the size of the entry's array checks the whole entry. A sound entry isn't checked again.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "os/file.hpp"
#include "transfer/byte_source.hpp"

namespace tonnage::transfer {

struct StoredEntry {
  std::string name;
  os::ByteRange range;
  std::uint32_t crc;
  /// A load checks the entry once this many of its bytes have been read.
  std::uint64_t due_bytes = 0;
  // Jobs share these two, and access them atomically.
  std::uint64_t bytes_read = 0;
  bool is_sound = false;
};

/// The stored entries of one file that have CRCs.
struct StoredEntries {
  /// Puts `with_tensors` in the order of their offsets, which reads rely on.
  void sort();
  /// The entries with tensors that end after `offset`.
  std::span<StoredEntry> from(std::uint64_t offset);

  std::vector<StoredEntry> with_tensors{};
  /// Those that say what the tensors are, such as a pickle.
  std::vector<StoredEntry> descriptions{};
  /// Whether the format's own tool checks the CRCs when it loads.
  bool are_checked_by_loads = false;
};

enum class Checks {
  of_a_load,  // What the format's own tool checks.
  all,        // The descriptions, and each entry that is touched. A new file would hide the damage.
};

/// Reads and checks the entries on many threads. Throws a FormatError that names the file and the
/// damaged entry.
void check_entries(const os::File& file, std::span<StoredEntry* const> entries);

/// A source whose `finish` checks the entries, or `source` itself if there is nothing to check.
/// `file` and `entries` must outlive the result.
std::unique_ptr<ByteSource> checking_source(std::unique_ptr<ByteSource> source,
                                            const os::File& file, StoredEntries& entries,
                                            Checks checks);

}  // namespace tonnage::transfer
