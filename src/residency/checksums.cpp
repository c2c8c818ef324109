#include "residency/checksums.hpp"

#include <algorithm>
#include <memory>
#include <tonnage/interop/sizes.hpp>
#include <utility>

#include "core/stream_state.hpp"
#include "memory/defaults.hpp"
#include "transfer/crc_tiles.hpp"

namespace tonnage::residency {
namespace {

using detail::CrcTile;

std::span<CrcTile> tiles_in(const Storage& list) {
  return {static_cast<CrcTile*>(list.data()), list.size() / sizeof(CrcTile)};
}

}  // namespace

Checksums::Checksums(const Storage& copy, const Stream& stream) { take(first_, copy, stream); }

void Checksums::take(Sum& sum, const Storage& copy, const Stream& stream) {
  const Span bytes(copy.data(), copy.nbytes(), DType::uint8, copy.device());
  const std::vector<CrcTile> tiles =
      stream ? transfer::cut_into_crc_tiles(bytes) : transfer::crcs_of_tiles({&bytes, 1});
  if (sum.tiles.empty()) {
    sum.tiles =
        Storage(tiles.size() * sizeof(CrcTile), DType::uint8,
                memory::scratch_allocator(stream ? Device::pinned() : Device::cpu()), stream);
  }
  std::ranges::uninitialized_copy(tiles, tiles_in(sum.tiles));
  if (stream && !tiles.empty()) {
    sum.tiles.record_stream(stream);
    detail::backend().compute_crcs(tiles_in(sum.tiles), detail::native(stream));
    sum.taken = stream.record();
  }
}

void Checksums::take_last(const Storage& copy, const Stream& stream) {
  // An earlier difference must not be overwritten before somebody has heard of it.
  if (has_last_ && differ()) {
    has_last_ = true;
    return;
  }
  take(last_, copy, stream);
  has_last_ = true;
}

bool Checksums::differ() {
  if (!has_last_) {
    return false;
  }
  first_.taken.synchronize();
  last_.taken.synchronize();
  has_last_ = false;
  return !std::ranges::equal(tiles_in(first_.tiles), tiles_in(last_.tiles), {}, &CrcTile::crc,
                             &CrcTile::crc);
}

}  // namespace tonnage::residency
