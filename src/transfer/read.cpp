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

struct FileRun {
  std::byte* dst;
  std::uint64_t offset;
};

/// Reads runs of `bytes` each in one call. Several go through `with_gaps`, made on first need.
void read_together(const io::Source& source, std::span<const FileRun> runs, std::size_t bytes,
                   detail::Scratch& with_gaps) {
  const auto [first_dst, start] = runs.front();
  if (runs.size() == 1) {
    source.read(first_dst, bytes, start);
    return;
  }
  if (!with_gaps) {
    with_gaps = detail::scratch(source.pace().step_bytes);
  }
  source.read(with_gaps.get(), runs.back().offset + bytes - start, start);
  for (const auto& [dst, offset] : runs) {
    std::memcpy(dst, with_gaps.get() + (offset - start), bytes);
  }
}

/// For a move that neither converts nor permutes. Runs that follow each other closely share a call.
void fetch(const io::Source& source, const Move& move) {
  if (move.is_flat()) {
    source.read(pointer_to(move.dst.start), move.src_bytes(), move.src.start);
    return;
  }
  const io::Pace pace = source.pace();
  const std::size_t largest_gap = move.src.shares_gaps ? 0 : pace.gap_bytes;
  std::size_t bytes = 0;  // All runs have one length.
  std::vector<FileRun> runs;
  detail::Scratch with_gaps;
  for_each_run(move, [&](std::uintptr_t dst, std::uint64_t offset, std::size_t count) {
    bytes = count * element_size(move.src.dtype);
    if (!runs.empty() &&
        (offset < runs.back().offset || offset - runs.back().offset > bytes + largest_gap ||
         offset + bytes - runs.front().offset > pace.step_bytes)) {
      read_together(source, runs, bytes, with_gaps);
      runs.clear();
    }
    runs.push_back({pointer_to(dst), offset});
  });
  read_together(source, runs, bytes, with_gaps);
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
