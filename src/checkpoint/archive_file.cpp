#include "checkpoint/archive_file.hpp"

#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>
#include <cstring>

#include "storage/operands.hpp"
#include "transfer/crc_tiles.hpp"

namespace tonnage::checkpoint {

constexpr formats::Format ArchiveFile::format{
    .endings = ".pt",
    .lay_out = [](std::vector<const TensorInfo*> pieces, const Metadata* /*metadata*/) {
      return formats::FileLayout{.tensors = std::move(pieces)};
    }};

ArchiveFile::ArchiveFile(std::span<const detail::Archive> archives, std::size_t alignment,
                         bool joins_runs)
    : joins_runs_(joins_runs) {
  detail::Operands lent{Stream()};
  entries_.reserve(archives.empty() ? 0 : archives[0].size());
  joined_.reserve(joins_runs ? 2 * entries_.capacity() + 1 : 0);
  for (const detail::Archive& archive : archives) {
    const std::uint64_t start = end_;
    const bool is_zip = archive.size() != 1 || !archive[0].name.empty();
    Zip zip{formats::ZipLayout(alignment), entries_.size(), archive.size()};
    for (const auto& [name, bytes, is_lent] : archive) {
      Text* const header = is_zip ? add(zip.layout.add(name, bytes.size())) : nullptr;
      add(bytes, is_lent ? Lifetime::lent : Lifetime::of_the_call);
      entries_.push_back({bytes.extent(), {end_ - bytes.size(), end_}, header, is_lent});
      if (is_lent) {
        lent.elements_of(&bytes);  // Orders the legacy stream behind a storage's own.
      }
    }
    if (is_zip) {
      zip.directory = add(zip.layout.directory(std::vector<std::uint32_t>(archive.size())));
      zips_.push_back(std::move(zip));
    }
    sizes_.push_back(end_ - start);
  }
  take_crcs(true);
}

void ArchiveFile::add(const View& bytes, Lifetime lifetime) {
  if (bytes.dtype() != DType::uint8 || !bytes.layout().is_row_major()) {
    throw ValueError("an archive's entry must be contiguous bytes");
  }
  const std::uint64_t start = std::exchange(end_, end_ + bytes.size());
  if (!joins_runs_ || bytes.size() > 64 * detail::kib || bytes.device() != Device::cpu() ||
      bytes.storage()) {
    pieces_.push_back({bytes, lifetime});
  } else if (end_ != start) {
    joined_.emplace_back(end_,
                         std::span(static_cast<const std::byte*>(bytes.data()), bytes.size()));
    if (pieces_.empty() || pieces_.back().run.size() == 0) {
      pieces_.push_back({bytes, lifetime, {start, start}});
    }
    pieces_.back().run.end = end_;
    run_bytes_ += bytes.size();
  }
}

io::SourcePtr ArchiveFile::runs() const {
  const auto read = [this](std::uint64_t offset, std::span<std::byte> dst) {
    auto member =
        std::ranges::upper_bound(joined_, offset, {}, [](const auto& each) { return each.first; });
    for (; !dst.empty(); offset = member++->first) {
      const auto rest = member->second.last(member->first - offset);
      const std::size_t count = std::min(rest.size(), dst.size());
      std::memcpy(dst.data(), rest.data(), count);
      dst = dst.subspan(count);
    }
  };
  return io::open_callers({.size = end_, .read = read, .is_thread_safe = true});
}

ArchiveFile::Text* ArchiveFile::add(std::string text) {
  text.shrink_to_fit();
  Text& kept = texts_.emplace_back(Text{end_, std::move(text)});
  add(View(kept.bytes.data(), DType::uint8, Layout::row_major({kept.bytes.size()})),
      Lifetime::of_the_job);
  return &kept;
}

void ArchiveFile::take_crcs(bool only_of_lent) {
  std::vector<Entry*> due;
  std::vector<Span> spans;
  for (Entry& entry : entries_) {
    if (!entry.crc && (entry.is_lent || !only_of_lent)) {
      due.push_back(&entry);
      spans.push_back(entry.bytes);
    }
  }
  const std::vector<detail::CrcTile> tiles = transfer::crcs_of_tiles(spans);
  auto tile = tiles.begin();
  for (Entry* const entry : due) {
    uLong crc = 0;
    for (std::uint64_t done = 0; done < entry->range.size(); done += tile++->size) {
      crc = crc32_combine(crc, tile->crc, static_cast<z_off_t>(tile->size));
    }
    entry->crc = static_cast<std::uint32_t>(crc);
  }
}

// The pieces point into the texts, so those change where they lie.
void ArchiveFile::put_crcs_in_texts() {
  for (const Zip& zip : zips_) {
    std::vector<std::uint32_t> crcs;
    for (const Entry& entry : std::span(entries_).subspan(zip.first_entry, zip.entry_count)) {
      const std::uint32_t crc = crcs.emplace_back(entry.crc.value());
      std::memcpy(&entry.header->bytes[formats::ZipLayout::crc_place], &crc, sizeof(crc));
    }
    std::ranges::copy(zip.layout.directory(crcs), zip.directory->bytes.begin());
  }
}

io::Sink& ArchiveFile::write_to(io::Sink& file) {
  if (!file.takes_any_order()) {
    take_crcs(false);
    put_crcs_in_texts();
  }
  std::vector<detail::ByteRange> ranges;
  for (const Entry& entry : entries_) {
    ranges.push_back(entry.range);
  }
  return sink_.emplace(file, std::move(ranges));
}

void ArchiveFile::complete() {
  const std::vector<std::uint32_t> written = sink_->crcs();
  std::size_t changed = 0;
  for (std::size_t at = 0; at < entries_.size(); ++at) {
    Entry& entry = entries_[at];
    if (std::exchange(entry.crc, written[at]).value_or(written[at]) == written[at]) {
      continue;
    }
    if (!entry.is_lent) {
      throw StateError("a tensor changed while it was being saved, so nothing was saved");
    }
    ++changed;
  }
  if (changed != 0) {
    throw StateError(fmt::format(
        "{} of the optimizer's tensors changed outside its step before the save had copied them, "
        "so nothing was saved or replaced; leave `optimizer` out of save_async",
        changed));
  }
  if (sink_->takes_any_order()) {
    put_crcs_in_texts();
    for (const Text& text : texts_) {
      sink_->write(text.offset, text.bytes);
    }
  }
}

}  // namespace tonnage::checkpoint
