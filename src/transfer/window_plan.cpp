#include "transfer/window_plan.hpp"

#include <algorithm>

namespace tonnage::transfer {
namespace {

/// What one core copies out of the page cache.
constexpr double staging_speed_of_a_core = 6.5e9;

/// A kernel can't swap bytes or convert misaligned numbers, and gaps would be pinned for nothing.
bool gpu_can_read(const Move& move) {
  return move.src.file != 0 && move.src.quantised == nullptr && move.is_flat() &&
         !move.src.is_big_endian &&
         (!move.converts() || move.src.start % element_size(move.src.dtype) == 0);
}

/// Numbers that don't change go as bytes, which need no alignment.
Move as_bytes_if_plain(Move move) {
  if (!move.converts()) {
    move.axes[0] = {move.src_bytes(), 1, 1};
    move.dst.dtype = move.src.dtype = DType::uint8;
  }
  return move;
}

}  // namespace

Window window_at(const Stage& stage, std::size_t first, std::size_t bytes) {
  Window window{first, stage.moves[stage.chunks[first].front().move].src.file};
  detail::ByteRange range;
  std::size_t taken = 0;
  std::vector<Tile> joined;
  for (; window.end < stage.chunks.size() && taken < bytes; ++window.end) {
    const std::span<const Tile> tiles = stage.chunks[window.end];
    const bool can_join = std::all_of(tiles.begin(), tiles.end(), [&](const Tile& tile) {
      const Move& move = stage.moves[tile.move];
      if (!gpu_can_read(move) || move.src.file != window.file) {
        return false;
      }
      const std::size_t element = element_size(move.src.dtype);
      const std::uint64_t begin = move.src.start + tile.first * element;
      const detail::ByteRange part{begin, begin + tile.size * element};
      range = taken == 0 ? part : range.joined(part);
      taken += part.size();
      return true;
    });
    if (!can_join || range.size() > taken + taken / 4) {
      break;
    }
    window.range = range;
    for (const Tile& tile : tiles) {
      if (!joined.empty() && joined.back().move == tile.move) {
        joined.back().size += tile.size;
      } else {
        joined.push_back(tile);
      }
    }
  }
  for (const Tile& tile : joined) {
    window.moves.push_back(as_bytes_if_plain(stage.chunks.move_of(tile, stage.moves)));
  }
  return window;
}

SpeedEstimates::SpeedEstimates(std::size_t threads)
    : best_staging_(staging_speed_of_a_core * static_cast<double>(threads)),
      staging_(best_staging_) {}

// One slow stretch, such as the first with its new slots, may be chance.
void SpeedEstimates::note_staging(double speed) { staging_ = (staging_ + speed) / 2; }

// Whatever slowed the cores may have passed, so staging gets another try in time.
void SpeedEstimates::note_pinning(double speed, double weight) {
  pinning_ += (speed - pinning_) * std::min(weight, 1.0);
  staging_ += (best_staging_ - staging_) / 8;
}

}  // namespace tonnage::transfer
