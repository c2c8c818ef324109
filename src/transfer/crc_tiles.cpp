#include "transfer/crc_tiles.hpp"

#include <libdeflate.h>

#include <algorithm>
#include <map>
#include <memory>

#include "memory/sleep.hpp"
#include "transfer/order.hpp"
#include "transfer/staging.hpp"

namespace tonnage::transfer {
namespace {

using detail::CrcTile;

constexpr std::size_t crc_tile_bytes = detail::mib;

void compute_crcs_on_gpu(int gpu, std::span<CrcTile* const> tiles) {
  StagedWork work(gpu);
  while (!tiles.empty()) {
    Slot slot = Slot::acquire(gpu);
    const std::span staged(reinterpret_cast<CrcTile*>(slot.data()),
                           std::min(tiles.size(), slot_bytes / sizeof(CrcTile)));
    for (std::size_t at = 0; at < staged.size(); ++at) {
      std::construct_at(&staged[at], *tiles[at]);
    }
    detail::backend().compute_crcs(staged, slot.choose_stream(Carrier::kernel));
    slot.submit(work);
    slot.wait();
    for (std::size_t at = 0; at < staged.size(); ++at) {
      tiles[at]->crc = staged[at].crc;
    }
    tiles = tiles.subspan(staged.size());
  }
}

}  // namespace

std::vector<CrcTile> cut_into_crc_tiles(const Span& span) {
  std::vector<CrcTile> tiles;
  for (std::size_t done = 0; done < span.nbytes(); done += crc_tile_bytes) {
    tiles.push_back({static_cast<const std::byte*>(span.data()) + done,
                     static_cast<std::uint32_t>(std::min(crc_tile_bytes, span.nbytes() - done))});
  }
  return tiles;
}

std::vector<CrcTile> crcs_of_tiles(std::span<const Span> spans) {
  std::size_t count = 0;
  for (const Span& span : spans) {
    count += detail::divide_up(span.nbytes(), crc_tile_bytes);
  }
  std::vector<CrcTile> tiles;
  tiles.reserve(count);  // `by_gpu` points into it.
  std::map<int, std::vector<CrcTile*>> by_gpu;
  memory::Awake awake;
  for (const Span& span : spans) {
    const Device device = detail::usable_as(span.device());
    awake.keep(detail::address(span.data()));
    if (!device.is_cuda()) {
      follow(device, {});
    }
    for (const CrcTile& cut : cut_into_crc_tiles(span)) {
      CrcTile& tile = tiles.emplace_back(cut);
      if (device.is_cuda()) {
        by_gpu[device.index()].push_back(&tile);
      } else {
        tile.crc = libdeflate_crc32(0, tile.data, tile.size);
      }
    }
  }
  for (const auto& [gpu, on_gpu] : by_gpu) {
    follow(Device::cuda(gpu), {});
    compute_crcs_on_gpu(gpu, on_gpu);
  }
  return tiles;
}

}  // namespace tonnage::transfer
