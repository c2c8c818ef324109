#include "transfer/chunks.hpp"

#include <algorithm>

#include "core/sizes.hpp"

namespace tonnage::transfer {
namespace {

/// A chunk is at most this fraction of the way to the nearer end.
constexpr std::size_t taper = 16;

}  // namespace

Chunks::Chunks(std::span<const Extent> pieces, ChunkSizes sizes) {
  std::size_t total = 0;
  for (const Extent& piece : pieces) {
    total += piece.size * piece.element_bytes;
  }
  std::size_t done = 0;
  std::size_t capacity = 0;
  std::size_t used = 0;
  for (std::size_t piece = 0; piece < pieces.size(); ++piece) {
    const auto [size, element_bytes] = pieces[piece];
    for (std::size_t first = 0; first < size;) {
      if (used == capacity) {
        const std::size_t tapered = std::min(done, total - done) / taper;
        capacity =
            std::clamp(tapered - tapered % sizes.min_bytes, sizes.min_bytes, sizes.max_bytes);
        used = 0;
        starts_.push_back(segments_.size());
      }
      const std::size_t taken = std::min(size - first, (capacity - used) / element_bytes);
      segments_.push_back({piece, first, taken, used});
      first += taken;
      done += taken * element_bytes;
      used += detail::round_up(taken * element_bytes, alignment);
    }
  }
  starts_.push_back(segments_.size());
}

}  // namespace tonnage::transfer
