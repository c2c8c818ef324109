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

/// Fills in the CRCs of the tiles that have those numbers.
void compute_crcs_on_gpu(int gpu, std::span<CrcTile> tiles, std::span<const std::size_t> numbers) {
  StagedWork work(gpu);
  while (!numbers.empty()) {
    Slot slot = Slot::acquire(gpu);
    const std::span staged(reinterpret_cast<CrcTile*>(slot.data()),
                           std::min(numbers.size(), slot_bytes / sizeof(CrcTile)));
    for (std::size_t at = 0; at < staged.size(); ++at) {
      std::construct_at(&staged[at], tiles[numbers[at]]);
    }
    detail::backend().compute_crcs(staged, slot.choose_stream(Carrier::kernel));
    slot.submit(work);
    slot.wait();
    for (std::size_t at = 0; at < staged.size(); ++at) {
      tiles[numbers[at]].crc = staged[at].crc;
    }
    numbers = numbers.subspan(staged.size());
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
  std::vector<CrcTile> tiles;
  std::map<int, std::vector<std::size_t>> by_gpu;
  memory::Awake awake;
  for (const Span& span : spans) {
    const Device device = detail::usable_as(span.device());
    awake.keep(detail::address(span.data()));
    if (!device.is_cuda()) {
      follow(device, {});
    }
    for (CrcTile tile : cut_into_crc_tiles(span)) {
      if (device.is_cuda()) {
        by_gpu[device.index()].push_back(tiles.size());
      } else {
        tile.crc = libdeflate_crc32(0, tile.data, tile.size);
      }
      tiles.push_back(tile);
    }
  }
  for (const auto& [gpu, numbers] : by_gpu) {
    follow(Device::cuda(gpu), {});
    compute_crcs_on_gpu(gpu, tiles, numbers);
  }
  return tiles;
}

}  // namespace tonnage::transfer
