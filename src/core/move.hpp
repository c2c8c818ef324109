// The unit of all work: a box of elements that goes from one place to another.
//
// Every copy, load and save becomes a list of moves. Both sides of a move have the same axes, and
// each axis has a stride on each side, so a move says at once what is permuted, skipped, repeated
// and converted. A side lies in memory or in a file. A move only describes: nothing here touches
// the elements.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <tonnage/small_vector.hpp>
#include <tonnage/span.hpp>

namespace tonnage::detail {

struct ConversionLosses;
class Joined;
struct Quantised;

/// Where one side of a move starts, and what it holds.
struct Side {
  /// The `file` of a side in a quantised or a joined tensor, which lies in no memory either.
  static constexpr std::uint32_t in_tensor = UINT32_MAX;

  /// The address of the element whose indices are all 0, or its offset in the file or the tensor.
  std::uintptr_t start = 0;
  /// If set, index i on the first axis stands for `rows[i]`, which is in range. The array lies
  /// where this side's reader or writer can reach it.
  const std::int64_t* rows = nullptr;
  // If one of these is set, the side lies in that tensor, whose elements count in row-major order.
  // `for_each_box` gives their indices on each axis (boxes.hpp). A destination that is `quantised`
  // lies in that weight's codes instead, and its move writes the scales too.
  const Quantised* quantised = nullptr;
  const Joined* joined = nullptr;
  /// `cpu` for a file.
  Device device = Device::cpu();
  /// 0 for memory. Otherwise one more than the file's place in the job's list.
  std::uint32_t file = 0;
  DType dtype{};
  bool is_big_endian = false;
  /// Set if other tiles will read what lies in this side's gaps, so that a read should skip them.
  bool shares_gaps = false;

  std::ptrdiff_t element_bytes() const { return static_cast<std::ptrdiff_t>(element_size(dtype)); }
};

inline std::byte* pointer_to(std::uintptr_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(*-int-to-ptr)
}

/// Unsigned arithmetic wraps around, which serves for negative strides too.
constexpr std::uintptr_t stepped(std::uintptr_t start, std::size_t index, std::ptrdiff_t stride) {
  return start + index * static_cast<std::uintptr_t>(stride);
}

struct MoveAxis {
  std::size_t length;
  // In bytes.
  std::ptrdiff_t dst_stride;
  std::ptrdiff_t src_stride;
};

using MoveAxes = SmallVector<MoveAxis, 2>;

/// A move is never empty, and outside the functions that build it, it is normalised.
struct Move {
  Side dst{};
  Side src{};
  MoveAxes axes{};
  /// Where the conversion notes what it loses, or null. For a kernel it lies in pinned memory.
  ConversionLosses* losses = nullptr;
  /// The caller's copy or request that this is a part of.
  std::size_t number = 0;

  std::size_t size() const {
    std::size_t size = 1;
    for (const MoveAxis& axis : axes) {
      size *= axis.length;
    }
    return size;
  }
  std::size_t dst_bytes() const { return size() * element_size(dst.dtype); }
  std::size_t src_bytes() const { return size() * element_size(src.dtype); }

  bool is_indexed() const { return dst.rows != nullptr || src.rows != nullptr; }
  bool converts() const { return dst.dtype != src.dtype || src.quantised != nullptr; }
  /// Whether the last axis is contiguous on both sides.
  bool has_runs() const {
    return axes.back().dst_stride == dst.element_bytes() &&
           axes.back().src_stride == src.element_bytes();
  }
  /// Whether it is one contiguous run.
  bool is_flat() const { return axes.size() == 1 && has_runs(); }
  /// Whether the bytes can move as they lie, which is all that a copy engine can do.
  bool is_plain() const { return is_flat() && !converts(); }
  /// Whether the source's fastest axis is not the destination's.
  bool permutes() const;

  /// Gives the same move in the fewest axes, at least one. They are in the order of the
  /// destination's strides, which are positive, except that an indexed axis stays first, and
  /// never stands alone. A quantised weight's rows aren't merged, so that its tiles are boxes.
  void normalise();
};

inline Side side_of(const void* data, DType dtype, Device device) {
  return {.start = reinterpret_cast<std::uintptr_t>(data), .device = device, .dtype = dtype};
}

inline Move flat_move(const Side& dst, const Side& src, std::size_t size) {
  Move move{dst, src, {}};
  move.axes.push_back({size, dst.element_bytes(), src.element_bytes()});
  return move;
}

/// The spans are contiguous, and have one size, which isn't 0.
inline Move flat_move(const Span& dst, const Span& src) {
  return flat_move(side_of(dst.data(), dst.dtype(), dst.device()),
                   side_of(src.data(), src.dtype(), src.device()), dst.size());
}

/// Calls `visit(dst, src)` with the addresses of each index of `axes`, in order.
template <class Visit>
void for_each_index(std::span<const MoveAxis> axes, std::uintptr_t dst, std::uintptr_t src,
                    const Visit& visit) {
  if (axes.empty()) {
    visit(dst, src);
    return;
  }
  const auto [length, dst_stride, src_stride] = axes.front();
  for (std::size_t index = 0; index < length; ++index) {
    const std::uintptr_t to = stepped(dst, index, dst_stride);
    const std::uintptr_t from = stepped(src, index, src_stride);
    axes.size() == 1 ? visit(to, from) : for_each_index(axes.subspan(1), to, from, visit);
  }
}

/// The same for all but the last `inner` axes of a move, which don't include an indexed one.
template <class Visit>
void for_each_index(const Move& move, std::size_t inner, const Visit& visit) {
  const std::span outer(move.axes.begin(), move.axes.size() - inner);
  if (!move.is_indexed()) {
    for_each_index(outer, move.dst.start, move.src.start, visit);
    return;
  }
  const auto at = [](const Side& side, std::size_t index, std::ptrdiff_t stride) {
    return stepped(side.start,
                   side.rows != nullptr ? static_cast<std::size_t>(side.rows[index]) : index,
                   stride);
  };
  for (std::size_t index = 0; index < outer[0].length; ++index) {
    for_each_index(outer.subspan(1), at(move.dst, index, outer[0].dst_stride),
                   at(move.src, index, outer[0].src_stride), visit);
  }
}

/// Calls `visit(dst, src, count)` for each run of elements that is contiguous on both sides.
template <class Visit>
void for_each_run(const Move& move, const Visit& visit) {
  const std::size_t count = move.has_runs() ? move.axes.back().length : 1;
  for_each_index(move, move.has_runs() ? 1 : 0,
                 [&](std::uintptr_t dst, std::uintptr_t src) { visit(dst, src, count); });
}

}  // namespace tonnage::detail
