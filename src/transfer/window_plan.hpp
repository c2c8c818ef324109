// Decides when, and for which chunks, an upload pins a file's cached pages instead of copying them
// to slots. These are pure functions, which touch no file or GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/byte_range.hpp"
#include "transfer/plan.hpp"

namespace tonnage::transfer {

/// Neighbouring chunks whose bytes lie closely in one file, as the GPU can take them.
struct Window {
  /// The chunk after its last.
  std::size_t end;
  /// As in `Side`.
  std::uint32_t file = 0;
  detail::ByteRange range{};
  /// Their sources are offsets in the file.
  std::vector<Move> moves{};
};

/// The window of about `bytes` that starts with the chunk `first`. It may be smaller, or empty.
Window window_at(const Stage& stage, std::size_t first, std::size_t bytes);

/// The speeds that staging and pinning are expected to reach, corrected as an upload goes.
class SpeedEstimates {
 public:
  explicit SpeedEstimates(std::size_t threads);

  bool favour_pinning() const { return pinning_ > staging_; }

  // In bytes a second.
  void note_staging(double speed);
  /// `weight` is 1 for a whole stretch.
  void note_pinning(double speed, double weight = 1);

 private:
  double best_staging_;
  double staging_;
  /// The driver pins and unpins at 32 GB/s, however many threads ask, and staging adds a little.
  double pinning_ = 34e9;
};

}  // namespace tonnage::transfer
