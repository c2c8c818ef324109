#include "io/checksum_sink.hpp"

#include <libdeflate.h>
#include <zlib.h>

#include <algorithm>

namespace tonnage::io {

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
      const std::uint32_t crc =
          libdeflate_crc32(0, static_cast<const char*>(data) + (part.begin - offset), part.size());
      const std::lock_guard lock(mutex_);
      pieces_.emplace(part.begin, Piece{part.size(), crc});
    }
  }
}

std::vector<std::uint32_t> ChecksumSink::crcs() const {
  std::vector<std::uint32_t> crcs;
  for (const detail::ByteRange& range : ranges_) {
    uLong crc = 0;
    for (std::uint64_t at = range.begin; at < range.end;) {
      const Piece piece = pieces_.at(at);
      crc = crc32_combine(crc, piece.crc, static_cast<z_off_t>(piece.size));
      at += piece.size;
    }
    crcs.push_back(static_cast<std::uint32_t>(crc));
  }
  return crcs;
}

}  // namespace tonnage::io
