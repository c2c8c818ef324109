#include "checkpoint/archive_file.hpp"

#include <fmt/format.h>
#include <libdeflate.h>
#include <zlib.h>

#include <algorithm>

#include "storage/operands.hpp"
#include "transfer/crc_tiles.hpp"

namespace tonnage::checkpoint {

ArchiveFile::ArchiveFile(std::span<const detail::Archive> archives, std::size_t alignment) {
  for (const detail::Archive& archive : archives) {
    const std::uint64_t start = end_;
    const bool is_zip = archive.size() != 1 || !archive[0].name.empty();
    Zip zip{formats::ZipLayout(alignment)};
    for (const auto& [name, bytes, is_lent] : archive) {
      const std::uint64_t header = end_;
      if (is_zip) {
        add(zip.layout.add(name, bytes.size()));
      }
      const std::uint64_t begin = end_;
      add(bytes, is_lent ? Lifetime::lent : Lifetime::of_the_call);
      zip.entries.push_back({header, begin, end_});
      if (is_lent) {
        lent_.push_back(zip.entries.back());
      }
    }
    if (is_zip) {
      add(zip.layout.directory(std::vector<std::uint32_t>(archive.size())));
      zips_.push_back(std::move(zip));
    }
    sizes_.push_back(end_ - start);
  }
  take_crcs_of_lent();
}

void ArchiveFile::take_crcs_of_lent() {
  detail::Operands operands{Stream()};
  std::vector<Span> spans;
  for (const auto& [bytes, lifetime] : pieces_) {
    if (lifetime == Lifetime::lent) {
      operands.elements_of(&bytes);  // Orders the legacy stream behind a storage's own.
      spans.push_back(bytes.extent());
    }
  }
  const std::vector<detail::CrcTile> tiles = transfer::crcs_of_tiles(spans);
  auto tile = tiles.begin();
  for (const Placed& entry : lent_) {
    for (std::uint64_t offset = entry.begin; offset < entry.end; offset += tile++->size) {
      expected_.push_back({offset, tile->size, tile->crc});
    }
  }
}

void ArchiveFile::check_lent() const {
  const auto changed = std::ranges::count_if(lent_, [&](const Placed& entry) {
    return crc_of(checked_, entry.begin, entry.end) != crc_of(expected_, entry.begin, entry.end);
  });
  if (changed != 0) {
    throw StateError(fmt::format(
        "{} of the optimizer's tensors changed outside its step before the save had copied them, "
        "so nothing was saved or replaced; leave `optimizer` out of save_async",
        changed));
  }
}

std::uint32_t ArchiveFile::crc_of(const std::vector<Checked>& parts, std::uint64_t begin,
                                  std::uint64_t end) {
  uLong crc = 0;
  for (auto part = std::ranges::lower_bound(parts, begin, {}, &Checked::offset);
       part != parts.end() && part->offset < end; ++part) {
    crc = crc32_combine(crc, part->crc, static_cast<z_off_t>(part->size));
  }
  return static_cast<std::uint32_t>(crc);
}

void ArchiveFile::add(const View& bytes, Lifetime lifetime) {
  if (bytes.dtype() != DType::uint8 || !bytes.layout().is_row_major()) {
    throw ValueError("an archive's entry must be contiguous bytes");
  }
  pieces_.push_back({bytes, lifetime});
  end_ += bytes.size();
}

void ArchiveFile::add(std::string text) {
  const std::string& kept = texts_.emplace_back(std::move(text));
  add(View(kept.data(), DType::uint8, Layout::row_major({kept.size()})), Lifetime::of_the_job);
}

void ArchiveFile::note_written(std::uint64_t offset, std::span<const std::byte> bytes) {
  const std::uint32_t crc = libdeflate_crc32(0, bytes.data(), bytes.size());
  const std::lock_guard lock(mutex_);
  checked_.push_back({offset, bytes.size(), crc});
}

void ArchiveFile::finish(const os::NewFile& file) {
  std::ranges::sort(checked_, {}, &Checked::offset);
  check_lent();
  for (const Zip& zip : zips_) {
    std::vector<std::uint32_t> crcs;
    for (const auto& [header, begin, end] : zip.entries) {
      const std::uint32_t crc = crcs.emplace_back(crc_of(checked_, begin, end));
      file.write(header + formats::ZipLayout::crc_place,
                 {reinterpret_cast<const char*>(&crc), sizeof(crc)});
    }
    if (!zip.entries.empty()) {
      file.write(zip.entries.back().end, zip.layout.directory(crcs));
    }
  }
}

}  // namespace tonnage::checkpoint
