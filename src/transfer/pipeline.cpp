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
constexpr ChunkSizes chunk_sizes{slot_bytes / 2, slot_bytes};

/// A segment's place in a slot.
Span in_pinned(const Slot& slot, const Segment& segment, DType dtype) {
  return {slot.data() + segment.offset, segment.size, dtype, Device::pinned()};
}

DType link_dtype(const Piece& piece) {
  return transfer::link_dtype(piece.src.dtype(), piece.dst.dtype());
}

void upload_chunk(std::span<const Piece> pieces, std::span<const Segment> chunk, int device) {
  Slot slot = Slot::acquire(device);
  for (const Segment& segment : chunk) {
    const Piece& piece = pieces[segment.piece];
    const Span staged = in_pinned(slot, segment, link_dtype(piece));
    piece.src.read(staged, segment.first, cpu::Stores::cached);
    enqueue(piece.dst.subspan(segment.first, segment.size), staged, slot.stream());
  }
  slot.submit();
}

/// Keeps a few chunks on their way down, so that the link works while the threads empty slots.
class Download {
 public:
  Download(const Span& dst, const Span& src)
      : dst_(dst),
        src_(src),
        link_(transfer::link_dtype(dst.dtype(), src.dtype())),
        chunks_(std::array{Extent{src.size(), element_size(link_)}}, chunk_sizes) {}

  std::size_t chunk_count() const { return chunks_.size(); }

  /// Each call completes one chunk.
  void step() {
    auto [slot, segment] = next_requested();
    slot.wait();
    cpu::convert(dst_.subspan(segment.first, segment.size), in_pinned(slot, segment, link_),
                 cpu::stores_for(dst_.nbytes()));
  }

 private:
  struct Requested {
    Slot slot;
    Segment segment;
  };

  /// Waits for a slot only while no chunk is queued, so calls never deadlock over slots.
  Requested next_requested() {
    const int device = src_.device().index();
    const std::lock_guard lock(mutex_);
    if (requested_.empty()) {
      request(Slot::acquire(device));
    }
    while (requested_.size() <= read_ahead && next_ < chunks_.size()) {
      std::optional<Slot> slot = Slot::try_acquire(device);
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
    const Segment& segment = chunks_[next_].front();
    enqueue(in_pinned(slot, segment, link_), src_.subspan(segment.first, segment.size),
            slot.stream());
    slot.submit();
    requested_.push_back({std::move(slot), segment});
    ++next_;
  }

  Span dst_;
  Span src_;
  DType link_;
  Chunks chunks_;
  std::mutex mutex_;
  std::deque<Requested> requested_;
  std::size_t next_ = 0;
};

}  // namespace

void upload(std::span<const Piece> pieces, int device) {
  std::vector<Extent> extents;
  for (const Piece& piece : pieces) {
    extents.push_back({piece.dst.size(), element_size(link_dtype(piece))});
  }
  const Chunks chunks(extents, chunk_sizes);
  try {
    cpu::parallel_for(chunks.size(), max_width,
                      [&](std::size_t chunk) { upload_chunk(pieces, chunks[chunk], device); });
    finish_staged_work(device);
  } catch (...) {
    detail::attempt([&] { finish_staged_work(device); });
    throw;
  }
}

void download(const Span& dst, const Span& src) {
  Download download(dst, src);
  try {
    cpu::parallel_for(download.chunk_count(), max_width, [&](std::size_t) { download.step(); });
  } catch (...) {
    detail::attempt([&] { finish_staged_work(src.device().index()); });
    throw;
  }
}

}  // namespace tonnage::transfer
