#include "transfer/checksum.hpp"

#include <fmt/format.h>
#include <libdeflate.h>
#include <zlib.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <tonnage/interop/text.hpp>

#include "core/scratch.hpp"
#include "os/workers.hpp"

namespace tonnage::transfer {
namespace {

/// A smaller piece is cheaper to read again than to keep.
constexpr std::size_t least_kept_piece_bytes = 4 * detail::kib;
constexpr std::size_t checksum_step_bytes = 256 * detail::kib;

bool is_sound(StoredEntry& entry) { return std::atomic_ref(entry.is_sound).load(); }

/// The CRCs of some ranges of a file, which may overlap.
class PieceCrcs {
 public:
  explicit PieceCrcs(const os::File& file) : file_(file) {}

  /// Safe from any thread.
  void add(const std::byte* data, os::ByteRange range) {
    const std::uint32_t crc = libdeflate_crc32(0, data, range.size());
    const std::lock_guard lock(mutex_);
    pieces_.emplace(range.begin, Piece{range.end, crc});
  }

  void check(std::span<StoredEntry* const> entries) {
    read_gaps(entries);
    for (StoredEntry* const entry : entries) {
      uLong crc = 0;
      for (std::uint64_t at = entry->range.begin; at < entry->range.end;) {
        const Piece piece = pieces_.at(at);
        crc = crc32_combine(crc, piece.crc, static_cast<z_off_t>(piece.end - at));
        at = piece.end;
      }
      if (crc != entry->crc) {
        file_.check_unchanged();
        throw FormatError(fmt::format("{}: the entry {} is damaged: its CRC is wrong", file_.name(),
                                      detail::quote(entry->name)));
      }
      std::atomic_ref(entry->is_sound).store(true);
    }
  }

 private:
  struct Piece {
    std::uint64_t end;
    std::uint32_t crc;
  };

  /// Afterwards a chain of pieces leads from each entry's start to its end.
  void read_gaps(std::span<StoredEntry* const> entries) {
    std::vector<os::ByteRange> gaps;
    std::size_t cost = 0;
    for (const StoredEntry* const entry : entries) {
      for (std::uint64_t at = entry->range.begin; at < entry->range.end;) {
        const auto next = pieces_.lower_bound(at);
        const std::uint64_t known = next != pieces_.end() ? next->first : UINT64_MAX;
        if (known == at) {
          at = next->second.end;
          continue;
        }
        gaps.push_back({at, std::min({known, entry->range.end, at + checksum_step_bytes})});
        cost += std::max(gaps.back().size(), least_kept_piece_bytes);
        at = gaps.back().end;
      }
    }
    os::parallel_for(gaps.size(), 1 + cost / detail::mib, [&](std::size_t number) {
      const os::ByteRange gap = gaps[number];
      const detail::Scratch buffer = detail::scratch(gap.size());
      file_.read(buffer.get(), gap.size(), gap.begin);
      add(buffer.get(), gap);
    });
  }

  const os::File& file_;
  std::mutex mutex_;
  std::map<std::uint64_t, Piece> pieces_;  // By their first bytes.
};

/// It offers no window, since the host must see the bytes.
class CheckingSource final : public ByteSource {
 public:
  CheckingSource(std::unique_ptr<ByteSource> source, const os::File& file, StoredEntries& entries,
                 Checks checks)
      : ByteSource(source->is_cold()),
        source_(std::move(source)),
        entries_(entries),
        checks_(checks),
        pieces_(file) {}

  bool is_sequential() const override { return source_->is_sequential(); }

  void read(std::byte* dst, std::size_t bytes, std::uint64_t offset) const override {
    source_->read(dst, bytes, offset);
    for (StoredEntry& entry : entries_.from(offset)) {
      const os::ByteRange part{std::max(offset, entry.range.begin),
                               std::min(offset + bytes, entry.range.end)};
      if (part.begin >= part.end) {
        break;
      }
      if (is_sound(entry)) {
        continue;
      }
      if (part.size() >= least_kept_piece_bytes) {
        pieces_.add(dst + (part.begin - offset), part);
      }
      const std::lock_guard lock(mutex_);
      bytes_read_[&entry] += part.size();
    }
  }

  void finish() const override {
    source_->finish();
    std::vector<StoredEntry*> due;
    for (StoredEntry& entry : entries_.descriptions) {
      if (checks_ == Checks::all && !is_sound(entry)) {
        due.push_back(&entry);
      }
    }
    for (const auto& [entry, bytes] : std::exchange(bytes_read_, {})) {
      const std::uint64_t so_far = std::atomic_ref(entry->bytes_read) += bytes;
      if ((checks_ == Checks::all || so_far >= entry->due_bytes) && !is_sound(*entry)) {
        due.push_back(entry);
      }
    }
    pieces_.check(due);
  }

 private:
  std::unique_ptr<ByteSource> source_;
  StoredEntries& entries_;
  Checks checks_;
  mutable PieceCrcs pieces_;
  mutable std::mutex mutex_;
  mutable std::map<StoredEntry*, std::uint64_t> bytes_read_;
};

}  // namespace

void StoredEntries::sort() {
  std::ranges::sort(with_tensors, {}, [](const StoredEntry& entry) { return entry.range.begin; });
}

std::span<StoredEntry> StoredEntries::from(std::uint64_t offset) {
  return {std::ranges::upper_bound(with_tensors, offset, {},
                                   [](const StoredEntry& entry) { return entry.range.end; }),
          with_tensors.end()};
}

void check_entries(const os::File& file, std::span<StoredEntry* const> entries) {
  std::vector<StoredEntry*> due;
  std::ranges::copy_if(entries, std::back_inserter(due),
                       [](StoredEntry* entry) { return !is_sound(*entry); });
  PieceCrcs(file).check(due);
}

std::unique_ptr<ByteSource> checking_source(std::unique_ptr<ByteSource> source,
                                            const os::File& file, StoredEntries& entries,
                                            Checks checks) {
  if ((entries.with_tensors.empty() && entries.descriptions.empty()) ||
      (checks == Checks::of_a_load && !entries.are_checked_by_loads)) {
    return source;
  }
  return std::make_unique<CheckingSource>(std::move(source), file, entries, checks);
}

}  // namespace tonnage::transfer
