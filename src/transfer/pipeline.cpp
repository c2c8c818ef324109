#include "transfer/pipeline.hpp"

#include <algorithm>
#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <tonnage/interop/sizes.hpp>
#include <vector>

#include "cpu/permute.hpp"
#include "os/pages.hpp"
#include "os/workers.hpp"
#include "transfer/enqueue.hpp"
#include "transfer/host.hpp"
#include "transfer/staging.hpp"

namespace tonnage::transfer {
namespace {

/// The most threads in one copy. Each needs two slots to keep busy.
constexpr std::size_t max_width = max_slots / 2;
/// The chunks that a download asks for before a thread is free to take them. More would leave the
/// processor's cache before they are read.
constexpr std::size_t read_ahead = 2;
/// Up to here, a download is over before a worker has woken, so its caller does it all.
constexpr std::size_t lone_download_bytes = detail::mib;
/// Bringing a slot into a thread's caches is slow, and pays only if it is then filled many times.
constexpr std::size_t chunks_worth_caching = 8 * max_slots;
/// Asking whether the GPU is busy takes as long as ten chunks do.
constexpr std::size_t chunks_worth_a_probe = 64;
/// A copy engine takes a call for each of a chunk's tiles.
constexpr std::size_t max_engine_tiles = 8;

/// A tile's way into its slot, and out of it.
detail::TwoSteps through_slot(const Stage& stage, const Tile& tile, std::byte* slot) {
  const Move move = stage.chunks.move_of(tile, stage.moves);
  return through_buffer(move,
                        detail::side_of(slot + tile.offset, link_dtype(move), Device::pinned()),
                        stage.route == Route::upload ? Role::src : Role::dst);
}

/// Kernels are faster going up, where the copy engine pauses after each chunk, and for chunks of
/// many tiles. But on a congested GPU they wait for the program's kernels, and delay them.
Carrier carrier_for(std::span<const Move> staged, int device) {
  const bool up = staged[0].dst.device.is_cuda();
  const bool suits_engine = staged.size() <= max_engine_tiles &&
                            std::all_of(staged.begin(), staged.end(), std::mem_fn(&Move::is_plain));
  if (suits_engine &&
      ((!up && staged.size() == 1) || congestion_of(device).holds(Congestion::Clock::now()))) {
    return up ? Carrier::engine_up : Carrier::engine_down;
  }
  return Carrier::kernel;
}

/// Queues a chunk's way over the link.
void send_slot(Slot& slot, std::span<const Move> staged, StagedWork& work) {
  const Carrier carrier = carrier_for(staged, work.device());
  const detail::StreamRef stream = slot.choose_stream(carrier);
  if (carrier != Carrier::kernel) {
    for (const Move& move : staged) {
      enqueue_runs(move, stream);
    }
  } else if (staged.size() == 1) {
    detail::backend().run(staged[0], stream);
  } else {
    enqueue(staged, stream);
  }
  slot.submit(work);
}

/// Keeps a few chunks on their way down, so that the link works while the threads empty slots.
class Download {
 public:
  Download(const Stage& stage, const Context& context)
      : stage_(stage),
        context_(context),
        work_(stage.src.index()),
        bytes_(stage.bytes_written()),
        width_(context.max_threads == 1 || bytes_ <= lone_download_bytes
                   ? 1
                   : std::min(max_width, os::thread_count())) {}

  void run() {
    os::parallel_for(stage_.chunks.size(), std::min(width_, context_.max_threads),
                     [&](std::size_t turn) {
                       prefault(turn + 2 * width_);
                       context_.count(stage_, complete_next());
                     });
  }

 private:
  struct Requested {
    Slot slot;
    std::size_t chunk;
  };

  /// A fault during the copy would leave the chunk in its slot until it has left the cache.
  void prefault(std::size_t chunk) const {
    if (chunk < stage_.chunks.size() && stage_.chunks[chunk].size() <= max_engine_tiles) {
      for (const Tile& tile : stage_.chunks[chunk]) {
        if (const Move move = stage_.chunks.move_of(tile, stage_.moves); move.is_flat()) {
          os::prefault(detail::pointer_to(move.dst.start), move.dst_bytes());
        }
      }
    }
  }

  /// Returns the chunk's number.
  std::size_t complete_next() {
    auto [slot, chunk] = next_requested();
    slot.wait();
    for (const Tile& tile : stage_.chunks[chunk]) {
      cpu::run(through_slot(stage_, tile, slot.data()).out_of_buffer, cpu::stores_for(bytes_));
    }
    return chunk;
  }

  /// Waits for a slot only while no chunk is queued, so calls never deadlock over slots.
  Requested next_requested() {
    const std::lock_guard lock(mutex_);
    if (requested_.empty()) {
      request(Slot::acquire(work_.device()));
    }
    // The first thread asks for the others too, while they wake.
    while ((requested_.size() <= read_ahead || next_ < width_) && next_ < stage_.chunks.size()) {
      std::optional<Slot> slot = Slot::try_acquire(work_.device());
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
    std::vector<Move> staged;
    staged.reserve(stage_.chunks[next_].size());
    for (const Tile& tile : stage_.chunks[next_]) {
      staged.push_back(through_slot(stage_, tile, slot.data()).into_buffer);
    }
    send_slot(slot, staged, work_);
    requested_.push_back({std::move(slot), next_++});
  }

  const Stage& stage_;
  const Context& context_;
  StagedWork work_;
  std::size_t bytes_;
  std::size_t width_;
  std::mutex mutex_;
  std::deque<Requested> requested_;
  std::size_t next_ = 0;
};

}  // namespace

StagedUpload::StagedUpload(const Stage& stage, const Context& context)
    : stage_(stage),
      context_(context),
      congestion_(congestion_of(stage.dst.index())),
      work_(stage.dst.index()) {
  const auto is_busy = [&] { return !detail::backend().is_unused(work_.device()); };
  const bool is_long_read = !context.sources.empty() && stage.chunks.size() >= chunks_worth_a_probe;
  congestion_.begin_upload(is_long_read ? std::function(is_busy) : nullptr);
}

std::vector<Move> StagedUpload::fill(std::byte* buffer, std::size_t chunk) const {
  // A read from a file is a copy already, and a streaming one would be a second.
  const bool streams = stage_.chunks.size() < chunks_worth_caching && context_.sources.empty();
  std::vector<Move> staged;
  staged.reserve(stage_.chunks[chunk].size());
  for (const Tile& tile : stage_.chunks[chunk]) {
    auto [on_host, on_gpu] = through_slot(stage_, tile, buffer);
    move_to_host(on_host, context_, streams ? cpu::Stores::streaming : cpu::Stores::cached);
    staged.push_back(std::move(on_gpu));
  }
  return staged;
}

void StagedUpload::send(std::size_t first, std::size_t end) {
  in_flight_.clear();
  Slot::make_ahead(std::min(end - first, 2 * os::thread_count()), work_.device());
  context_.share_out(end - first, max_width, [&](std::size_t index) {
    {
      Slot slot = Slot::acquire(work_.device());
      send_slot(slot, fill(slot.data(), first + index), work_);
    }
    context_.count(stage_, first + index);
  });
}

std::size_t StagedUpload::send_beside(std::size_t first, const std::function<void()>& task) {
  constexpr std::size_t slots_for_a_helper = 6;
  constexpr std::size_t chunks_in_a_slot = 2;  // An upload's chunk fills half of one.
  const std::size_t helpers = std::min(max_width, os::thread_count()) - 1;
  const std::size_t wanted = std::min(helpers * slots_for_a_helper, max_slots / 2);
  Slot::make_ahead(2 * wanted, work_.device());
  std::vector<Slot> slots;
  while (slots.size() < wanted) {
    std::optional<Slot> slot = Slot::try_acquire(work_.device());
    if (!slot) {
      break;
    }
    slots.push_back(std::move(*slot));
  }
  in_flight_.clear();

  std::vector<std::vector<Move>> staged(
      std::min(slots.size() * chunks_in_a_slot, stage_.chunks.size() - first));
  std::atomic<std::size_t> taken = 0;
  std::atomic<bool> task_has_ended = false;
  os::parallel_for(helpers + 1, max_width, [&](std::size_t thread) {
    if (thread == 0) {
      task();
      task_has_ended = true;
    }
    for (std::size_t at = 0; !task_has_ended && (at = taken++) < staged.size();) {
      staged[at] = fill(slots[at / chunks_in_a_slot].data() +
                            at % chunks_in_a_slot * slot_bytes / chunks_in_a_slot,
                        first + at);
    }
  });
  staged.resize(std::min(taken.load(), staged.size()));
  for (std::size_t at = 0; at < staged.size(); at += chunks_in_a_slot) {
    if (at + 1 < staged.size()) {
      staged[at].insert(staged[at].end(), staged[at + 1].begin(), staged[at + 1].end());
    }
    send_slot(slots[at / chunks_in_a_slot], staged[at], work_);
  }
  in_flight_ = std::move(slots);
  context_.count(stage_.source_bytes(first, first + staged.size()));
  return first + staged.size();
}

void StagedUpload::finish() {
  in_flight_.clear();
  work_.finish();
}

void upload(const Stage& stage, const Context& context) {
  StagedUpload staged(stage, context);
  staged.send(0, stage.chunks.size());
  staged.finish();
}

void download(const Stage& stage, const Context& context) { Download(stage, context).run(); }

}  // namespace tonnage::transfer
