// Cuts a batch of pieces into the chunks that threads take one at a time.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace tonnage::transfer {

struct Extent {
  std::size_t size;
  std::size_t element_bytes;
};

/// A range of one piece's elements, and the byte at which it lies in its chunk's buffer.
struct Segment {
  std::size_t piece;
  std::size_t first;
  std::size_t size;
  std::size_t offset;
};

struct ChunkSizes {
  std::size_t min_bytes;
  std::size_t max_bytes;
};

/// Large pieces span several chunks, and small ones share a chunk.
class Chunks {
 public:
  /// Segments start at multiples of this, in the buffer and in their piece.
  static constexpr std::size_t alignment = 256;

  /// Chunks shrink towards both ends of the batch, because nothing overlaps the
  /// work on the first and the last.
  Chunks(std::span<const Extent> pieces, ChunkSizes sizes);

  std::size_t size() const { return starts_.size() - 1; }
  std::span<const Segment> operator[](std::size_t chunk) const {
    return std::span(segments_).subspan(starts_[chunk], starts_[chunk + 1] - starts_[chunk]);
  }

 private:
  std::vector<Segment> segments_;
  std::vector<std::size_t> starts_;
};

}  // namespace tonnage::transfer
