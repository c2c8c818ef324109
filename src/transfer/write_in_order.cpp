#include "transfer/write_in_order.hpp"

#include <algorithm>
#include <array>
#include <thread>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>
#include <utility>
#include <vector>

#include "core/scratch.hpp"
#include "transfer/write.hpp"

namespace tonnage::transfer {
namespace {

/// Two rounds are in memory at a time.
constexpr std::size_t windows_in_a_round = 8;
/// An upload is slower than two threads, and puts its memory to better use in parts under way.
constexpr std::size_t windows_in_a_round_of_uploads = 2;

/// A range of one file, and the parts of moves that fill it.
struct FileWindow {
  std::uint32_t file = 0;
  detail::ByteRange range{};
  std::vector<Move> moves{};
  std::size_t covered_bytes = 0;
  std::size_t source_bytes = 0;
  std::byte* data = nullptr;
  bool is_lent = false;
};

/// The bytes from the first that a move writes to its last, on the axes from `first` on.
std::uint64_t written_span(const Move& move, std::size_t first = 0) {
  std::uint64_t bytes = element_size(move.dst.dtype);
  for (std::size_t axis = first; axis < move.axes.size(); ++axis) {
    bytes += (move.axes[axis].length - 1) * static_cast<std::size_t>(move.axes[axis].dst_stride);
  }
  return bytes;
}

/// Adds the boxes of a move that lie in the window. The axes before `axis` have one index each.
void add_boxes_within(FileWindow& window, const Move& move, std::size_t axis = 0) {
  const auto [length, dst_stride, src_stride] = move.axes[axis];
  const std::uint64_t row_bytes = written_span(move, axis + 1);
  const auto rows_that_start_before = [&, length = length, stride = dst_stride](std::uint64_t end) {
    return std::min(length, detail::divide_up(end - std::min(end, move.dst.start),
                                              static_cast<std::size_t>(stride)));
  };
  const auto rows_that_end_by = [&](std::uint64_t end) {
    return rows_that_start_before(end + 1 - std::min(end + 1, row_bytes));
  };
  const std::size_t whole_rows_end = rows_that_end_by(window.range.end);
  const std::size_t end = rows_that_start_before(window.range.end);
  for (std::size_t row = rows_that_end_by(window.range.begin); row < end;) {
    Move box = move;
    box.dst.start = detail::stepped(move.dst.start, row, dst_stride);
    box.src.start = detail::stepped(move.src.start, row, src_stride);
    const bool is_whole = box.dst.start >= window.range.begin && row < whole_rows_end;
    box.axes[axis].length = is_whole ? whole_rows_end - row : 1;
    row += box.axes[axis].length;
    if (is_whole) {
      box.normalise();
      window.covered_bytes += box.dst_bytes();
      window.source_bytes += box.src_bytes();
      window.moves.push_back(std::move(box));
    } else {
      add_boxes_within(window, box, axis + 1);  // No element crosses a window's edge.
    }
  }
}

/// Cuts the ranges that some moves cover into windows, from first to last.
class FileWindows {
 public:
  explicit FileWindows(const std::vector<Move>& moves) {
    for (const Move& move : moves) {
      waiting_.push_back(&move);
    }
    std::ranges::sort(waiting_, std::greater(),
                      [](const Move* move) { return std::pair(move->dst.file, move->dst.start); });
  }

  /// Empty after the last window.
  std::vector<FileWindow> next_round(std::size_t most_windows) {
    std::vector<FileWindow> round;
    while (round.size() < most_windows && !(begun_.empty() && waiting_.empty())) {
      round.push_back(next());
    }
    return round;
  }

 private:
  static std::uint64_t end_of(const Move* move) { return move->dst.start + written_span(*move); }

  FileWindow next() {
    if (begun_.empty()) {
      file_ = waiting_.back()->dst.file;
      offset_ = waiting_.back()->dst.start;
    }
    const std::uint64_t limit = detail::round_up(offset_ + 1, detail::page_bytes);
    for (; !waiting_.empty() && waiting_.back()->dst.file == file_ &&
           waiting_.back()->dst.start < limit;
         waiting_.pop_back()) {
      begun_.push_back(waiting_.back());
    }
    const std::uint64_t end = std::min(limit, end_of(std::ranges::max(begun_, {}, end_of)));
    FileWindow window{file_, {std::exchange(offset_, end), end}};
    for (const Move* const move : begun_) {
      add_boxes_within(window, *move);
    }
    if (window.covered_bytes != window.range.size()) {
      throw StateError("a file that is written in order can't have gaps");
    }
    std::erase_if(begun_, [&](const Move* move) { return end_of(move) <= end; });
    return window;
  }

  std::vector<const Move*> waiting_;  // The next is last.
  std::vector<const Move*> begun_;
  std::uint32_t file_ = 0;
  std::uint64_t offset_ = 0;
};

/// Whether the host's memory has the window's bytes in one piece already.
bool lies_ready(const FileWindow& window) {
  const Move& move = window.moves.front();
  return window.moves.size() == 1 && move.is_plain() && move.src.file == 0 &&
         !move.src.device.is_cuda() && !move.src.is_big_endian;
}

void write_windows(const Stage& stage, const Context& context) {
  const std::thread::id caller = std::this_thread::get_id();
  std::vector<FileWindow> filled;
  const auto write_filled = [&] {
    for (const FileWindow& window : std::exchange(filled, {})) {
      io::Sink& sink = *context.destinations[window.file - 1];
      const std::string_view bytes(reinterpret_cast<const char*>(window.data), window.range.size());
      window.is_lent ? sink.lend(window.range.begin, bytes) : sink.write(window.range.begin, bytes);
      if (context.meter != nullptr) {
        context.meter->add(window.source_bytes);
      }
    }
  };
  FileWindows windows(stage.moves);
  const std::size_t most_windows = std::ranges::any_of(context.destinations, &io::Sink::borrows)
                                       ? windows_in_a_round_of_uploads
                                       : windows_in_a_round;
  std::array<detail::Scratch, windows_in_a_round> buffers;
  std::array<detail::Scratch, windows_in_a_round> buffers_of_filled;
  do {
    std::vector<FileWindow> round = windows.next_round(most_windows);
    context.share_out(round.size(), most_windows, [&](std::size_t number) {
      FileWindow& window = round[number];
      if (context.destinations[window.file - 1]->borrows() && lies_ready(window)) {
        window.data = detail::pointer_to(window.moves.front().src.start);
        window.is_lent = true;
        return;
      }
      if (!buffers[number]) {
        buffers[number] = detail::scratch(alignof(std::max_align_t) + detail::page_bytes);
      }
      // The memory is aligned as the range is, so that each element is.
      window.data = buffers[number].get() + window.range.begin % alignof(std::max_align_t);
      fill_window(window.data, window.range.begin, std::move(window.moves), context);
      if (std::this_thread::get_id() == caller) {
        write_filled();
      }
    });
    write_filled();  // If the workers took all the tasks.
    filled = std::move(round);
    buffers.swap(buffers_of_filled);
  } while (!filled.empty());
}

}  // namespace

void write_in_order(const Stage& stage, const Context& context) {
  const auto end_loans = [&](bool has_failed) {
    for (io::Sink* const sink : context.destinations) {
      sink->end_loans(has_failed);
    }
  };
  try {
    write_windows(stage, context);
    end_loans(false);
  } catch (...) {
    end_loans(true);
    throw;
  }
}

}  // namespace tonnage::transfer
