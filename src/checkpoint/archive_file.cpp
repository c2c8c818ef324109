#include "checkpoint/archive_file.hpp"

#include <libdeflate.h>
#include <zlib.h>

#include <algorithm>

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
    }
    if (is_zip) {
      add(zip.layout.directory(std::vector<std::uint32_t>(archive.size())));
      zips_.push_back(std::move(zip));
    }
    sizes_.push_back(end_ - start);
  }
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
  for (const Zip& zip : zips_) {
    std::vector<std::uint32_t> crcs;
    for (const auto& [header, begin, end] : zip.entries) {
      std::uint32_t& crc = crcs.emplace_back(0);
      for (auto part = std::ranges::lower_bound(checked_, begin, {}, &Checked::offset);
           part != checked_.end() && part->offset < end; ++part) {
        crc = static_cast<std::uint32_t>(
            crc32_combine(crc, part->crc, static_cast<z_off_t>(part->size)));
      }
      file.write(header + formats::ZipLayout::crc_place,
                 {reinterpret_cast<const char*>(&crc), sizeof(crc)});
    }
    if (!zip.entries.empty()) {
      file.write(zip.entries.back().end, zip.layout.directory(crcs));
    }
  }
}

}  // namespace tonnage::checkpoint
