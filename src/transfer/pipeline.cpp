#include "transfer/pipeline.hpp"

#include <deque>
#include <mutex>
#include <vector>

#include "core/cleanup.hpp"
#include "cpu/workers.hpp"
#include "transfer/chunks.hpp"
#include "transfer/plan.hpp"
#include "transfer/staging.hpp"

namespace tonnage::transfer {
namespace {

/// The most threads in one copy. Each needs two slots to keep busy.
constexpr std::size_t max_width = max_slots / 2;
/// The chunks that a download asks for before a thread is free to take them.
constexpr std::size_t read_ahead = 8;
/// With smaller chunks, the calls to the driver cost more than the bytes.
constexpr ChunkSizes download_chunks{slot_bytes / 2, slot_bytes};
/// With larger ones, a thread's two slots no longer stay in the caches. Whole slots gain 3% on an
/// idle host, and lose a quarter of a load's speed on a busy one.
constexpr ChunkSizes upload_chunks{slot_bytes / 2, slot_bytes / 2};
/// Bringing a slot into a thread's caches is slow, and pays only if it is then filled many times.
constexpr std::size_t chunks_worth_caching = 8 * max_slots;

/// A segment's place in a slot.
Span in_pinned(const Slot& slot, const Segment& segment, DType dtype) {
  return {slot.data() + segment.offset, segment.size, dtype, Device::pinned()};
}

DType staged_dtype(const Piece& piece) { return link_dtype(piece.src.dtype(), piece.dst.dtype()); }

DType staged_dtype(const SpanPair& pair) { return link_dtype(pair.dst.dtype(), pair.src.dtype()); }

template <class Copy>
Chunks chunks_of(std::span<const Copy> copies, ChunkSizes sizes) {
  std::vector<Extent> extents;
  extents.reserve(copies.size());
  for (const Copy& copy : copies) {
    extents.push_back({copy.dst.size(), element_size(staged_dtype(copy))});
  }
  return {extents, sizes};
}

void upload_chunk(std::span<const Piece> pieces, std::span<const Segment> chunk, int device,
                  cpu::Stores stores) {
  Slot slot = Slot::acquire(device);
  std::vector<SpanPair> staged;
  staged.reserve(chunk.size());
  for (const Segment& segment : chunk) {
    const Piece& piece = pieces[segment.piece];
    staged.push_back({piece.dst.subspan(segment.first, segment.size),
                      in_pinned(slot, segment, staged_dtype(piece))});
    piece.src.read(staged.back().src, segment.first, stores);
  }
  // The copy engine would pause after each chunk, while kernels on several streams overlap.
  if (staged.size() == 1) {
    detail::backend().convert(staged[0].dst, staged[0].src, slot.stream());
  } else {
    enqueue_many(staged, slot.stream());
  }
  slot.submit();
}

/// Keeps a few chunks on their way down, so that the link works while the threads empty slots.
class Download {
 public:
  Download(std::span<const SpanPair> pairs, int device)
      : pairs_(pairs), device_(device), chunks_(chunks_of(pairs, download_chunks)) {
    std::size_t written = 0;
    for (const SpanPair& pair : pairs) {
      written += pair.dst.nbytes();
    }
    stores_ = cpu::stores_for(written);
  }

  std::size_t chunk_count() const { return chunks_.size(); }

  /// Each call completes one chunk.
  void step() {
    auto [slot, chunk] = next_requested();
    slot.wait();
    for (const Segment& segment : chunks_[chunk]) {
      const SpanPair& pair = pairs_[segment.piece];
      cpu::convert(pair.dst.subspan(segment.first, segment.size),
                   in_pinned(slot, segment, staged_dtype(pair)), stores_);
    }
  }

 private:
  struct Requested {
    Slot slot;
    std::size_t chunk;
  };

  /// Waits for a slot only while no chunk is queued, so calls never deadlock over slots.
  Requested next_requested() {
    const std::lock_guard lock(mutex_);
    if (requested_.empty()) {
      request(Slot::acquire(device_));
    }
    while (requested_.size() <= read_ahead && next_ < chunks_.size()) {
      std::optional<Slot> slot = Slot::try_acquire(device_);
      if (!slot) {
        break;
      }
      request(std::move(*slot));
    }
    Requested first = std::move(requested_.front());
    requested_.pop_front();
    return first;
  }

  void request(Slot slot) {
    std::vector<SpanPair> staged;
    for (const Segment& segment : chunks_[next_]) {
      const SpanPair& pair = pairs_[segment.piece];
      staged.push_back({in_pinned(slot, segment, staged_dtype(pair)),
                        pair.src.subspan(segment.first, segment.size)});
    }
    enqueue_many(staged, slot.stream());
    slot.submit();
    requested_.push_back({std::move(slot), next_++});
  }

  std::span<const SpanPair> pairs_;
  int device_;
  cpu::Stores stores_;
  Chunks chunks_;
  std::mutex mutex_;
  std::deque<Requested> requested_;
  std::size_t next_ = 0;
};

}  // namespace

void upload(std::span<const Piece> pieces, int device, Meter* meter) {
  const Chunks chunks = chunks_of(pieces, upload_chunks);
  const auto stores =
      chunks.size() < chunks_worth_caching ? cpu::Stores::streaming : cpu::Stores::cached;
  try {
    cpu::parallel_for(chunks.size(), max_width, [&](std::size_t chunk) {
      upload_chunk(pieces, chunks[chunk], device, stores);
      count(meter, pieces, chunks[chunk]);
    });
    finish_staged_work(device);
  } catch (...) {
    detail::attempt([&] { finish_staged_work(device); });
    throw;
  }
}

void download(std::span<const SpanPair> pairs, int device) {
  Download download(pairs, device);
  try {
    cpu::parallel_for(download.chunk_count(), max_width, [&](std::size_t) { download.step(); });
  } catch (...) {
    detail::attempt([&] { finish_staged_work(device); });
    throw;
  }
}

}  // namespace tonnage::transfer
