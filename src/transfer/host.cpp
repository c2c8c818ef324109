#include "transfer/host.hpp"

#include <algorithm>
#include <vector>

#include "core/sizes.hpp"
#include "cpu/workers.hpp"
#include "transfer/chunks.hpp"

namespace tonnage::transfer {
namespace {

/// The smallest is worth waking a thread for. With the largest, threads seldom fault on the same
/// huge page, which both would then clear.
constexpr ChunkSizes chunk_sizes{512 * detail::kib, 8 * detail::mib};

template <class Work>
void for_each_chunk(std::span<const Extent> extents, const Work& work) {
  const Chunks chunks(extents, chunk_sizes);
  cpu::parallel_for(chunks.size(), cpu::thread_count(),
                    [&](std::size_t chunk) { work(chunks[chunk]); });
}

}  // namespace

void copy_on_host(std::span<const Piece> pieces, Meter* meter) {
  std::vector<Extent> extents;
  std::size_t written = 0;
  for (const auto& [dst, src] : pieces) {
    extents.push_back({dst.size(), std::max(element_size(dst.dtype()), element_size(src.dtype()))});
    written += dst.nbytes();
  }
  const cpu::Stores stores = cpu::stores_for(written);
  for_each_chunk(extents, [&](std::span<const Segment> chunk) {
    for (const Segment& segment : chunk) {
      const auto& [dst, src] = pieces[segment.piece];
      src.read(dst.subspan(segment.first, segment.size), segment.first, stores);
    }
    count(meter, pieces, chunk);
  });
}

void fill_on_host(const Span& dst, const Scalar& value) {
  const Extent extent{dst.size(), element_size(dst.dtype())};
  for_each_chunk({&extent, 1}, [&](std::span<const Segment> chunk) {
    const Segment& segment = chunk.front();
    cpu::fill(dst.subspan(segment.first, segment.size), value, cpu::stores_for(dst.nbytes()));
  });
}

}  // namespace tonnage::transfer
