#include "transfer/file_upload.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <optional>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/sizes.hpp>

#include "core/profiled.hpp"
#include "os/page_cache.hpp"
#include "transfer/enqueue.hpp"
#include "transfer/pipeline.hpp"
#include "transfer/window_plan.hpp"

namespace tonnage::transfer {
namespace {

using detail::backend;

/// Smaller windows cost more for each byte, and larger ones leave the other threads idle.
constexpr std::size_t window_bytes = 64 * detail::mib;
constexpr std::size_t least_window_bytes = 4 * detail::mib;
/// Fewer chunks than this are staged before pinning would have paid for its start.
constexpr std::size_t least_pinned_chunks = 48;
/// An upload chooses its way anew after each stretch. The link idles at the end of a pinned one.
constexpr std::size_t staged_stretch_chunks = 256;
constexpr std::size_t pinned_stretch_chunks = 1024;
/// The first is short, and counts for little, as it also makes the slots.
constexpr std::size_t first_pinned_stretch_chunks = 128;

/// Two windows at most: the GPU reads one while the next is being pinned.
class PinnedWindows : detail::Immovable {
 public:
  explicit PinnedWindows(int device)
      : stream_(backend().create_stream(device, detail::Priority::high)) {}

  ~PinnedWindows() {
    detail::attempt([&] { finish(); });
    unpin(earlier_);
    unpin(latest_);
    detail::attempt([&] { backend().destroy(stream_); });
  }

  /// False, with nothing sent, if the file system or the driver refuses.
  bool send(Window window, const io::Source& source) {
    const detail::Profiled scope("pin", window.range.size());
    const os::File* const file = source.local_file();
    std::optional<os::CacheWindow> pages =
        file != nullptr ? os::CacheWindow::map(*file, window.range) : std::nullopt;
    if (pages) {
      pages->populate();
    }
    if (!pages || !backend().pin_read_only(pages->data(), pages->size(), stream_.device)) {
      return false;
    }
    for (Move& move : window.moves) {
      move.src = detail::side_of(pages->at(move.src.start), move.src.dtype, Device::pinned());
    }
    // Unpinning waits for all queued work, so it comes when the least is queued.
    earlier_ = std::exchange(latest_, std::move(pages));
    finish();
    unpin(earlier_);
    enqueue(window.moves, stream_);
    return true;
  }

  void finish() { backend().synchronize(stream_); }

 private:
  void unpin(std::optional<os::CacheWindow>& pages) const noexcept {
    // Otherwise the driver would take a later mapping at those addresses for pinned.
    if (pages && !detail::attempt([&] { backend().unpin(pages->data(), stream_.device); })) {
      pages->abandon();
    }
    pages.reset();
  }

  detail::StreamRef stream_;
  std::optional<os::CacheWindow> earlier_;
  std::optional<os::CacheWindow> latest_;
};

class FileUpload {
 public:
  FileUpload(const Stage& stage, const Context& context)
      : stage_(stage), context_(context), staged_(stage, context) {}

  void run() {
    while (chunks_left() != 0) {
      const auto start = std::chrono::steady_clock::now();
      const std::size_t first = next_;
      const bool has_pinned = try_pinned_stretch();
      if (!has_pinned) {
        stage_next(staged_stretch_chunks);
      }
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      const auto bytes = static_cast<double>(stage_.source_bytes(first, next_));
      const double speed = bytes / time.count();
      has_pinned
          ? speeds_.note_pinning(speed, static_cast<double>(next_ - first) / pinned_stretch_chunks)
          : speeds_.note_staging(speed);
    }
    staged_.finish();
  }

 private:
  std::size_t chunks_left() const { return stage_.chunks.size() - next_; }

  void stage_next(std::size_t count) {
    const std::size_t first = next_;
    next_ += std::min(count, chunks_left());
    staged_.send(first, next_);
  }

  bool try_pinned_stretch() {
    if (was_refused_ || !speeds_.favour_pinning() || chunks_left() < least_pinned_chunks) {
      return false;
    }
    static std::atomic<bool> is_pinning = false;  // One call of the process pins at a time.
    if (is_pinning.exchange(true)) {
      return false;
    }
    const detail::OnExit turn([] { is_pinning = false; });
    if (os::other_threads_run()) {
      return false;
    }
    staged_.finish();  // The probe would see our own kernels.
    if (!backend().is_unused(stage_.dst.index())) {
      return false;
    }
    PinnedWindows windows(stage_.dst.index());
    const std::size_t end = next_ + std::exchange(stretch_chunks_, pinned_stretch_chunks);
    std::size_t skipped = os::thread_count();
    do {
      if (send_window(windows)) {
        skipped = os::thread_count();
      } else {  // Most often this is the one chunk that spans two files.
        stage_next(skipped);
        skipped *= 2;
      }
    } while (chunks_left() != 0 && !was_refused_ &&
             (next_ < end || chunks_left() < least_pinned_chunks) &&
             skipped <= staged_stretch_chunks);
    windows.finish();
    staged_.finish();
    return true;
  }

  /// False if the next chunks make no window.
  bool send_window(PinnedWindows& windows) {
    Window window = window_at(stage_, next_, window_bytes);
    if (window.range.size() < least_window_bytes) {
      return false;
    }
    const io::Source& source = *context_.sources.at(window.file);
    const std::size_t first = next_;
    const std::size_t end = window.end;
    next_ =
        staged_.send_beside(end, [&] { was_refused_ = !windows.send(std::move(window), source); });
    if (was_refused_) {
      staged_.send(first, end);
    } else {
      context_.count(stage_.source_bytes(first, end));
    }
    return true;
  }

  const Stage& stage_;
  const Context& context_;
  StagedUpload staged_;
  SpeedEstimates speeds_{os::thread_count()};
  std::size_t next_ = 0;
  std::size_t stretch_chunks_ = first_pinned_stretch_chunks;
  bool was_refused_ = false;
};

}  // namespace

void upload_or_pin(const Stage& stage, const Context& context) {
  if (context.sources.empty() || stage.chunks.size() < least_pinned_chunks ||
      context.ordering.is_detached || context.any_source(&io::Pace::waits) ||
      context.any_source(&io::Pace::is_sequential)) {
    upload(stage, context);
  } else {
    FileUpload(stage, context).run();
  }
}

}  // namespace tonnage::transfer
