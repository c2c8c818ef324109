#include "transfer/read.hpp"

#include <algorithm>
#include <cstring>
#include <tonnage/interop/dtype_traits.hpp>
#include <tonnage/interop/sizes.hpp>
#include <vector>

#include "core/scratch.hpp"
#include "core/tiles.hpp"
#include "cpu/permute.hpp"

namespace tonnage::transfer {
namespace {

using detail::Move;
using detail::pointer_to;

/// Reads runs of one length, and takes those that follow each other closely in one call.
class RunReader {
 public:
  RunReader(const io::Source& source, std::size_t largest_gap)
      : source_(source), step_bytes_(source.pace().step_bytes), largest_gap_(largest_gap) {}

  void add(std::byte* dst, std::uint64_t offset, std::size_t bytes) {
    const std::uint64_t last = runs_.empty() ? 0 : runs_.back().offset;
    if (!runs_.empty() && (offset < last || offset - last > bytes + largest_gap_ ||
                           offset + bytes - runs_.front().offset > step_bytes_)) {
      finish();
    }
    run_bytes_ = bytes;
    runs_.push_back({dst, offset});
  }

  void finish() {
    const auto [first_dst, start] = runs_.front();
    if (runs_.size() == 1) {
      source_.read(first_dst, run_bytes_, start);
    } else {
      if (!with_gaps_) {
        with_gaps_ = detail::scratch(step_bytes_);
      }
      source_.read(with_gaps_.get(), runs_.back().offset + run_bytes_ - start, start);
      for (const auto& [dst, offset] : runs_) {
        std::memcpy(dst, with_gaps_.get() + (offset - start), run_bytes_);
      }
    }
    runs_.clear();
  }

 private:
  struct Run {
    std::byte* dst;
    std::uint64_t offset;
  };

  const io::Source& source_;
  std::size_t step_bytes_;
  std::size_t largest_gap_;
  std::size_t run_bytes_ = 0;
  std::vector<Run> runs_;
  detail::Scratch with_gaps_;
};

/// For a move that neither converts nor permutes.
void fetch(const io::Source& source, const Move& move) {
  if (move.is_flat()) {
    source.read(pointer_to(move.dst.start), move.src_bytes(), move.src.start);
    return;
  }
  RunReader runs(source, move.src.shares_gaps ? 0 : source.pace().gap_bytes);
  for_each_run(move, [&](std::uintptr_t dst, std::uintptr_t src, std::size_t count) {
    runs.add(pointer_to(dst), src, count * element_size(move.src.dtype));
  });
  runs.finish();
}

template <std::size_t Size>
void swap_parts(std::byte* data, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += Size) {
    detail::Bits<Size> part = 0;
    std::memcpy(&part, data + at, Size);
    part = static_cast<detail::Bits<Size>>(__builtin_bswap64(part) >> (64 - 8 * Size));
    std::memcpy(data + at, &part, Size);
  }
}

void swap_bytes(std::byte* data, std::size_t bytes, DType dtype) {
  constexpr std::array swaps{swap_parts<1>, swap_parts<2>, swap_parts<4>, swap_parts<8>};
  swaps.at(std::countr_zero(detail::traits(dtype).part_size))(data, bytes);
}

}  // namespace

void read_from_file(const io::Source& source, const Move& move, cpu::Stores stores) {
  // A large destination is filled through a buffer even in its own dtype, as the kernel would
  // fetch each of its lines before writing it. A remote source has the bytes in a buffer already.
  if (move.has_runs() && !move.converts() && !move.src.is_big_endian &&
      (stores == cpu::Stores::cached || source.pace().is_remote)) {
    fetch(source, move);
    return;
  }
  // A block that is turned has short runs in the file unless it is large.
  const std::size_t block_bytes =
      std::min(move.src_bytes(), move.permutes() ? detail::mib : source.pace().step_bytes);
  const detail::Scratch buffer = detail::scratch(block_bytes);
  std::byte* const data = buffer.get();
  constexpr std::size_t file_weight = 16;
  const detail::Grid blocks(
      move, {block_bytes / element_size(move.src.dtype), detail::Role::src, file_weight});
  for (std::size_t number = 0; number < blocks.count(); ++number) {
    const Move block = blocks.tile(move, number);
    const auto [in, out] = through_buffer(
        block, detail::side_of(data, move.src.dtype, Device::cpu()), detail::Role::src);
    fetch(source, in);
    if (move.src.is_big_endian) {
      swap_bytes(data, in.dst_bytes(), move.src.dtype);
    }
    cpu::run(out, stores);
  }
}

}  // namespace tonnage::transfer
