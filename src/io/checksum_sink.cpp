#include "io/checksum_sink.hpp"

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
