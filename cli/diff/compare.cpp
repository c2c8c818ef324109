#include "diff/compare.hpp"

#include <algorithm>
#include <mutex>
#include <tonnage/interop/process.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/storage.hpp>
#include <vector>

#include "diff/pieces.hpp"

namespace tonnage::cli {
namespace {

/// One side of a batch. It gives many threads a share each, and is enough to keep a disk busy. From
/// 16 MiB on, a read would write past the processor's caches.
constexpr std::size_t batch_bytes = 12 * detail::mib;
constexpr std::size_t most_pieces_in_a_batch = 4096;
/// The most elements that a thread compares at a time.
constexpr std::size_t segment_size = 64 * detail::kib;

std::size_t wider_element_size(const TensorPair& pair) {
  return std::max(element_size(pair.tensors[0]->dtype), element_size(pair.tensors[1]->dtype));
}

class PairBatch {
 public:
  PairBatch(Tolerance tolerance, const Progress& progress, std::size_t total_bytes)
      : tolerance_(tolerance), progress_(progress), total_bytes_(total_bytes) {}

  /// Runs the batch first if the piece doesn't fit in it.
  void add(TensorPair& pair, const Piece& piece) {
    const std::size_t bytes = detail::round_up(piece.size * wider_element_size(pair), 64);
    if (used_bytes_ + bytes > batch_bytes || entries_.size() == most_pieces_in_a_batch ||
        (!entries_.empty() && pair.sources != entries_.front().pair->sources)) {
      run();
    }
    entries_.push_back({&pair, piece, used_bytes_});
    used_bytes_ += bytes;
  }

  /// Reads and compares the pieces, and empties the batch.
  void run() {
    if (entries_.empty()) {
      return;
    }
    detail::parallel_for(2, 2, [&](std::size_t side) { read(side); });
    measure();
    for (const Entry& entry : entries_) {
      done_bytes_ += elements(entry, 0).nbytes() + elements(entry, 1).nbytes();
    }
    entries_.clear();
    used_bytes_ = 0;
  }

 private:
  struct Entry {
    TensorPair* pair;
    Piece piece;
    /// Where the piece lies in either side's buffer.
    std::size_t offset;
  };

  Span elements(const Entry& entry, std::size_t side) const {
    return {static_cast<std::byte*>(buffers_[side].span().writable_data()) + entry.offset,
            entry.piece.size, entry.pair->tensors[side]->dtype};
  }

  void read(std::size_t side) {
    std::vector<ReadRequest> requests;
    requests.reserve(entries_.size());
    for (const Entry& entry : entries_) {
      requests.push_back({.name = entry.pair->tensors[side]->name,
                          .dst = elements(entry, side),
                          .box = entry.piece.box});
    }
    ReadOptions options;
    options.progress = [&](std::size_t, std::size_t) {  // Either side may wait for a network.
      const std::scoped_lock lock(mutex_);
      return progress_(done_bytes_, total_bytes_);
    };
    entries_.front().pair->sources[side]->read(requests, options);
  }

  void measure() {
    std::vector<std::pair<const Entry*, std::size_t>> segments;
    for (const Entry& entry : entries_) {
      for (std::size_t first = 0; first < entry.piece.size; first += segment_size) {
        segments.emplace_back(&entry, first);
      }
    }
    detail::parallel_for(segments.size(), detail::thread_count(), [&](std::size_t at) {
      measure_segment(*segments[at].first, segments[at].second);
    });
  }

  void measure_segment(const Entry& entry, std::size_t first) {
    const std::size_t size = std::min(segment_size, entry.piece.size - first);
    Difference found = difference_of(elements(entry, 0).subspan(first, size),
                                     elements(entry, 1).subspan(first, size),
                                     entry.pair->is_encoded() ? Tolerance() : tolerance_);
    if (found.largest) {
      found.largest->indices = entry.piece.indices_in_tensor(first + found.largest->indices[0]);
    }
    const std::scoped_lock lock(mutex_);
    entry.pair->difference.merge(found);
  }

  Tolerance tolerance_;
  const Progress& progress_;
  std::mutex mutex_;  // For `progress_` and the pairs' differences.
  std::size_t total_bytes_;
  std::size_t done_bytes_ = 0;
  std::array<Storage, 2> buffers_{Storage(batch_bytes, DType::uint8),
                                  Storage(batch_bytes, DType::uint8)};
  std::vector<Entry> entries_;
  std::size_t used_bytes_ = 0;
};

}  // namespace

bool TensorPair::is_comparable() const {
  const auto [a, b] = tensors;
  return a->shape_of_numbers() == b->shape_of_numbers() &&
         (&a->encoding() == &b->encoding() || (a->encoding().is_plain && b->encoding().is_plain));
}

void compare(std::span<TensorPair> pairs, Tolerance tolerance, const Progress& progress) {
  std::size_t total_bytes = 0;
  for (const TensorPair& pair : pairs) {
    total_bytes += pair.is_comparable() ? pair.tensors[0]->nbytes + pair.tensors[1]->nbytes : 0;
  }
  PairBatch batch(tolerance, progress, total_bytes);
  for (TensorPair& pair : pairs) {
    const auto [a, b] = pair.tensors;
    pair.difference = {.is_identical = pair.is_comparable() && a->dtype == b->dtype};
    if (pair.is_comparable()) {
      for (const Piece& piece : cut_into_pieces(a->shape, batch_bytes / wider_element_size(pair))) {
        batch.add(pair, piece);
      }
    }
  }
  batch.run();
  progress(total_bytes, total_bytes);
}

}  // namespace tonnage::cli
