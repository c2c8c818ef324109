#include "cpu/permute.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <tonnage/interop/sizes.hpp>

#include "core/scratch.hpp"
#include "core/tiles.hpp"

namespace tonnage::cpu {
namespace {

using detail::Move;
using detail::MoveAxis;
using detail::pointer_to;
using detail::Role;

/// Two buffers of this size fit in a core's second-level cache.
constexpr std::size_t cached_block_bytes = 256 * detail::kib;
/// Shorter runs are gathered first, so that the conversion kernels see many elements at a time.
constexpr std::size_t long_run = 2 * group_size;
/// A shorter run is mostly the parts of lines at its ends, which can't be streamed.
constexpr std::size_t streamed_run_bytes = 512;

/// The hardware can't guess where the next run starts. So this cuts the runs into pieces, and while
/// it converts one piece, it asks for the piece that comes about a page later.
void convert_runs(const Move& move, Stores stores) {
  struct Piece {
    std::uintptr_t dst;
    std::uintptr_t src;
    std::size_t count;
  };
  constexpr std::size_t most_waiting = 32;
  const std::size_t dst_size = element_size(move.dst.dtype);
  const std::size_t src_size = element_size(move.src.dtype);
  const std::size_t count = move.axes.back().length;
  // Pieces of one length, so that each asks for all of the later one.
  const std::size_t pieces = detail::divide_up(count * src_size, a_page_ahead);
  const std::size_t step =
      std::min(count, detail::round_up(detail::divide_up(count, pieces), group_size));
  const std::size_t ahead =
      std::clamp<std::size_t>(a_page_ahead / (step * src_size), 1, most_waiting - 1);
  Converter convert(move, count * dst_size >= streamed_run_bytes ? stores : Stores::cached);
  std::array<Piece, most_waiting> waiting;
  std::size_t listed = 0;
  const auto convert_piece = [&](std::size_t number, std::uintptr_t later) {
    const Piece& piece = waiting[number % most_waiting];
    convert(pointer_to(piece.dst), pointer_to(piece.src), piece.count, pointer_to(later));
  };
  for_each_index(move, 1, [&](std::uintptr_t dst, std::uintptr_t src) {
    for (std::size_t first = 0; first < count; first += step) {
      const Piece& piece = waiting[listed % most_waiting] = {
          dst + first * dst_size, src + first * src_size, std::min(step, count - first)};
      if (listed++ >= ahead) {
        convert_piece(listed - 1 - ahead, piece.src);
      }
    }
  });
  for (std::size_t number = listed - std::min(listed, ahead); number < listed; ++number) {
    convert_piece(number, waiting[number % most_waiting].src);
  }
}

template <std::size_t Size>
void copy_spaced(const Move& move) {
  const MoveAxis inner = move.axes.back();
  for_each_index(move, 1, [inner](std::uintptr_t dst, std::uintptr_t src) {
    for (std::size_t index = 0; index < inner.length; ++index) {
      std::memcpy(pointer_to(detail::stepped(dst, index, inner.dst_stride)),
                  pointer_to(detail::stepped(src, index, inner.src_stride)), Size);
    }
  });
}

/// Copies without turning: in runs, or else element by element.
void copy_in_order(const Move& move, Stores stores) {
  constexpr std::array spaced{copy_spaced<1>, copy_spaced<2>, copy_spaced<4>, copy_spaced<8>,
                              copy_spaced<16>};
  move.has_runs() ? convert_runs(move, stores)
                  : spaced.at(std::countr_zero(element_size(move.src.dtype)))(move);
}

/// Both sides lie in buffers, without gaps.
void turn(Move move) {
  const std::ptrdiff_t element = move.src.element_bytes();
  MoveAxis* const across =
      std::find_if(move.axes.begin(), move.axes.end(),
                   [&](const MoveAxis& axis) { return std::abs(axis.src_stride) == element; });
  if (across >= &move.axes.back()) {
    copy_in_order(move, Stores::cached);
    return;
  }
  if (across->src_stride < 0) {
    move.dst.start = detail::stepped(move.dst.start, across->length - 1, across->dst_stride);
    move.src.start = detail::stepped(move.src.start, across->length - 1, across->src_stride);
    across->dst_stride = -across->dst_stride;
  }
  const MoveAxis rows = move.axes.back();
  const MoveAxis columns = *across;
  *across = move.axes[move.axes.size() - 2];
  const TransposeKernel transpose =
      kernels().transpose.at(std::countr_zero(element_size(move.src.dtype)));
  for_each_index(move, 2, [&](std::uintptr_t dst, std::uintptr_t src) {
    transpose(pointer_to(dst), columns.dst_stride, pointer_to(src), rows.src_stride, rows.length,
              columns.length);
  });
}

bool can_go_straight(const Move& move) {
  return !move.converts() || (move.has_runs() && move.axes.back().length >= long_run);
}

/// Each step fills one of the two buffers, and leaves the rest of the move reading from that.
void run_block(Move rest, std::byte* buffer, std::byte* other, Stores stores) {
  const auto split = [&](DType dtype, Role order) {
    std::swap(buffer, other);
    auto [step, next] = through_buffer(rest, detail::side_of(buffer, dtype, Device::cpu()), order);
    rest = std::move(next);
    return step;
  };
  const bool permutes = rest.permutes();
  const bool is_indexed = rest.is_indexed();
  copy_in_order(split(rest.src.dtype, permutes ? Role::src : Role::dst), Stores::cached);
  // Gathered rows are one more axis now, which may be the destination's fastest.
  if (permutes || rest.permutes()) {
    turn(split(rest.src.dtype, Role::dst));
  } else if (is_indexed && !rest.has_runs()) {  // Or it is reversed, or a repeated axis follows it.
    copy_in_order(split(rest.src.dtype, Role::dst), Stores::cached);
  }
  if (!can_go_straight(rest)) {
    convert_runs(split(rest.dst.dtype, Role::dst), Stores::cached);
  }
  copy_in_order(rest, stores);
}

}  // namespace

void run(const Move& move, Stores stores) {
  if (move.is_flat()) {
    // The fence after streaming stores takes longer than they save on a short run.
    constexpr std::size_t least_streamed_bytes = 4096;
    Converter(move, move.dst_bytes() < least_streamed_bytes ? Stores::cached : stores)(
        pointer_to(move.dst.start), pointer_to(move.src.start), move.size());
    return;
  }
  if (!move.permutes() && can_go_straight(move)) {
    copy_in_order(move, stores);
    return;
  }
  const std::size_t element = std::max(element_size(move.dst.dtype), element_size(move.src.dtype));
  const std::size_t bytes =
      detail::round_up(std::min(cached_block_bytes, move.size() * element), line_bytes);
  const detail::Scratch buffers = detail::scratch(2 * bytes + line_bytes);
  std::byte* const first = buffers.get() + (0 - detail::address(buffers.get())) % line_bytes;
  const detail::Grid blocks(move, {bytes / element});
  for (std::size_t number = 0; number < blocks.count(); ++number) {
    run_block(blocks.tile(move, number), first, first + bytes, stores);
  }
}

}  // namespace tonnage::cpu
