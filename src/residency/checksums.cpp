#include "residency/checksums.hpp"

#include <algorithm>
#include <memory>
#include <utility>

#include "core/stream_state.hpp"
#include "memory/defaults.hpp"
#include "storage/body.hpp"
#include "transfer/crc_tiles.hpp"

namespace tonnage::residency {
namespace {

using detail::CrcTile;

std::span<CrcTile> tiles_in(const Storage& list) {
  return {static_cast<CrcTile*>(list.data()), list.size() / sizeof(CrcTile)};
}

}  // namespace

void Watches::Sum::take(const Storage& copy, const Stream& stream) {
  const Span bytes = detail::bytes_of(copy);
  const std::vector<CrcTile> tiles =
      stream ? transfer::cut_into_crc_tiles(bytes) : transfer::crcs_of_tiles({&bytes, 1});
  if (list.empty()) {
    list = Storage(tiles.size() * sizeof(CrcTile), DType::uint8,
                   memory::scratch_allocator(stream ? Device::pinned() : Device::cpu()), stream);
  }
  std::ranges::uninitialized_copy(tiles, tiles_in(list));
  if (stream && !tiles.empty()) {
    list.record_stream(stream);
    detail::backend().compute_crcs(tiles_in(list), detail::native(stream));
    taken = stream.record();
  }
}

void Watches::begin(std::size_t weight, const Storage& copy, const Stream& stream) {
  if (!watches_[weight]) {
    auto watch = std::make_unique<Watch>();
    watch->first.take(copy, stream);
    watches_[weight] = std::move(watch);
  }
}

void Watches::end(std::size_t weight, const Storage& copy, const Stream& stream) {
  // An earlier difference must not be overwritten before somebody has heard of it.
  if (!was_written(weight)) {
    watches_[weight]->last.take(copy, stream);
  }
  watches_[weight]->has_last = true;
}

bool Watches::was_written(std::size_t weight) {
  if (!watches_[weight] || !watches_[weight]->has_last) {
    return false;
  }
  auto& [first, last, has_last] = *watches_[weight];
  first.taken.synchronize();
  last.taken.synchronize();
  has_last = false;
  return !std::ranges::equal(tiles_in(first.list), tiles_in(last.list), {}, &CrcTile::crc,
                             &CrcTile::crc);
}

}  // namespace tonnage::residency
