#include "io/checksum.hpp"

#include <fmt/format.h>
#include <libdeflate.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <span>
#include <tonnage/error.hpp>
#include <tonnage/interop/text.hpp>
#include <utility>

#include "core/scratch.hpp"
#include "os/workers.hpp"

namespace tonnage::io {
namespace {

/// A smaller piece is cheaper to read again than to keep.
constexpr std::size_t least_kept_piece_bytes = 4 * detail::kib;
constexpr std::size_t checksum_step_bytes = 256 * detail::kib;

bool is_sound(StoredEntry& entry) { return std::atomic_ref(entry.is_sound).load(); }

/// The entries that end after `offset`, of some that are in the order of their offsets.
std::span<StoredEntry> entries_from(std::vector<StoredEntry>& entries, std::uint64_t offset) {
  return {std::ranges::upper_bound(entries, offset, {},
                                   [](const StoredEntry& entry) { return entry.range.end; }),
          entries.end()};
}

/// One job's source. It offers no local file to pin, since the host must see the bytes.
class CheckingSource final : public Wrapper {
 public:
  CheckingSource(SourcePtr source, const Source& file, StoredEntries& entries, Checks checks)
      : Wrapper(std::move(source)), file_(file), entries_(entries), checks_(checks) {}

  Pace pace() const override { return inner().pace(); }
  void expect(ByteRange range) const override { inner().expect(range); }

  void read(void* dst, std::size_t bytes, std::uint64_t offset) const override {
    inner().read(dst, bytes, offset);
    for (StoredEntry& entry : entries_from(entries_.with_tensors, offset)) {
      const ByteRange part{std::max(offset, entry.range.begin),
                           std::min(offset + bytes, entry.range.end)};
      if (part.begin >= part.end) {
        break;
      }
      if (is_sound(entry)) {
        continue;
      }
      if (part.size() >= least_kept_piece_bytes) {
        pieces_.add(static_cast<std::byte*>(dst) + (part.begin - offset), part);
      }
      const std::lock_guard lock(mutex_);
      bytes_read_[&entry] += part.size();
    }
  }

  void finish() const override {
    inner().finish();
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
    pieces_.check(file_, due);
  }

 private:
  const Source& file_;
  StoredEntries& entries_;
  Checks checks_;
  mutable PieceCrcs pieces_;
  mutable std::mutex mutex_;
  mutable std::map<StoredEntry*, std::uint64_t> bytes_read_;
};

class CheckedArchive final : public Wrapper {
 public:
  CheckedArchive(const Source& file, StoredEntries entries)
      : Wrapper(borrowed(file)), entries_(std::move(entries)) {
    std::ranges::sort(entries_.with_tensors, {},
                      [](const StoredEntry& entry) { return entry.range.begin; });
  }

  Pace pace() const override { return inner().pace(); }
  const os::File* local_file() const override { return inner().local_file(); }
  void read(void* dst, std::size_t bytes, std::uint64_t offset) const override {
    inner().read(dst, bytes, offset);
  }

  SourcePtr will_need(const Demand& demand, const ReadMode& mode) const override {
    SourcePtr source = inner().will_need(demand, mode);
    if (mode.checks == Checks::of_a_load && !entries_.are_checked_by_loads) {
      return source;
    }
    return std::make_shared<CheckingSource>(std::move(source), inner(), entries_, mode.checks);
  }

  void check_tensors_at(std::span<const std::uint64_t> offsets) const override {
    std::vector<StoredEntry*> due;
    for (const std::uint64_t offset : offsets) {
      if (const auto later = entries_from(entries_.with_tensors, offset);
          entries_.are_checked_by_loads && !later.empty() && later[0].range.begin <= offset &&
          !is_sound(later[0])) {
        due.push_back(later.data());
      }
    }
    PieceCrcs().check(inner(), due);
  }

 private:
  mutable StoredEntries entries_;
};

}  // namespace

void PieceCrcs::add(const std::byte* data, ByteRange range) {
  const std::uint32_t crc = libdeflate_crc32(0, data, range.size());
  const std::lock_guard lock(mutex_);
  pieces_.emplace(range.begin, Piece{range.end, crc});
}

std::uint32_t PieceCrcs::crc_of(ByteRange range) const {
  uLong crc = 0;
  for (std::uint64_t at = range.begin; at < range.end;) {
    const Piece piece = pieces_.at(at);
    crc = crc32_combine(crc, piece.crc, static_cast<z_off_t>(piece.end - at));
    at = piece.end;
  }
  return static_cast<std::uint32_t>(crc);
}

void PieceCrcs::check(const Source& file, std::span<StoredEntry* const> entries) {
  read_gaps(file, entries);
  for (StoredEntry* const entry : entries) {
    if (crc_of(entry->range) != entry->crc) {
      file.check_unchanged();
      throw FormatError(fmt::format("{}: the entry {} is damaged: its CRC is wrong", file.name(),
                                    detail::quote(entry->name)));
    }
    std::atomic_ref(entry->is_sound).store(true);
  }
}

/// Afterwards a chain of pieces leads from each entry's start to its end.
void PieceCrcs::read_gaps(const Source& file, std::span<StoredEntry* const> entries) {
  std::vector<ByteRange> gaps;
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
    const ByteRange gap = gaps[number];
    const detail::Scratch buffer = detail::scratch(gap.size());
    file.read(buffer.get(), gap.size(), gap.begin);
    add(buffer.get(), gap);
  });
}

void check_entry(const Source& file, StoredEntry entry) {
  PieceCrcs().check(file, std::array{&entry});
}

SourcePtr checked(const Source& file, StoredEntries entries) {
  return std::make_shared<CheckedArchive>(file, std::move(entries));
}

void ChecksumSink::write(std::uint64_t offset, std::string_view bytes) {
  take_crcs(offset, bytes.data(), bytes.size());
  sink_.write(offset, bytes);
}

void ChecksumSink::fill(std::uint64_t offset, std::size_t size, const Filler& filler) {
  sink_.fill(offset, size, [&](std::byte* memory) {
    filler(memory);
    take_crcs(offset, memory, size);
  });
}

void ChecksumSink::take_crcs(std::uint64_t offset, const void* data, std::size_t size) {
  for (auto range = std::ranges::upper_bound(ranges_, offset, {}, &detail::ByteRange::end);
       range != ranges_.end() && range->begin < offset + size; ++range) {
    const detail::ByteRange part{std::max(offset, range->begin),
                                 std::min(offset + size, range->end)};
    if (part.size() != 0) {
      pieces_.add(static_cast<const std::byte*>(data) + (part.begin - offset), part);
    }
  }
}

std::vector<std::uint32_t> ChecksumSink::crcs() const {
  std::vector<std::uint32_t> crcs;
  for (const detail::ByteRange& range : ranges_) {
    crcs.push_back(pieces_.crc_of(range));
  }
  return crcs;
}

}  // namespace tonnage::io
