#include "transfer/write_in_order.hpp"

#include <algorithm>
#include <array>
#include <thread>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>
#include <utility>
#include <vector>

#include "core/overlap.hpp"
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
  std::size_t source_bytes = 0;
  std::byte* data = nullptr;
  bool is_lent = false;
};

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
  static std::uint64_t end_of(const Move* move) { return bounds_of(*move, Role::dst).end; }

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
      add_parts_within(*move, Role::dst, window.range, window.moves);
    }
    std::size_t covered_bytes = 0;
    for (const Move& part : window.moves) {
      covered_bytes += part.dst_bytes();
      window.source_bytes += part.src_bytes();
    }
    if (covered_bytes != window.range.size()) {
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
      context.count(window.source_bytes);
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
