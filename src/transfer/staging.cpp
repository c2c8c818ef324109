#include "transfer/staging.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <span>
#include <thread>
#include <tonnage/error.hpp>
#include <tonnage/interop/cleanup.hpp>
#include <utility>
#include <vector>

#include "core/sure_allocator.hpp"
#include "memory/page_sources.hpp"

namespace tonnage::transfer {

using detail::backend;
using detail::EventRef;
using detail::StreamRef;

struct SlotState {
  std::byte* data = nullptr;
  detail::SureMap<int, EventRef> events;  // By GPU.
  std::optional<EventRef> pending;        // Follows the last work on `data`.
  bool by_kernel = false;                 // That work's carrier.
  std::thread::id user;                   // The last one.
  std::atomic<std::uint64_t> waits = 0;   // Each ends a use.
};

namespace {

/// With fewer, the link idles between chunks. CUDA has 8 queues for kernels by default.
constexpr std::size_t kernel_streams = 8;

class Staging {
 public:
  Staging() : congestion_(static_cast<std::size_t>(backend().device_count())) {
    free_.reserve(max_slots);
  }

  SlotState* take() {
    std::unique_lock lock(mutex_);
    if (has_spare_slot()) {
      return pick();
    }
    const std::uint64_t ticket = tickets_++;
    changed_.wait(lock, [&] { return ticket == served_ && has_slot(); });
    ++served_;
    changed_.notify_all();
    return pick();
  }

  SlotState* try_take() {
    const std::lock_guard lock(mutex_);
    return has_spare_slot() ? pick() : nullptr;
  }

  /// Takes those of the first `count` that have never been used.
  std::span<SlotState> take_new(std::size_t count) {
    const std::lock_guard lock(mutex_);
    const std::size_t first = used_;
    used_ = std::clamp(count, used_, max_slots);
    return std::span(slots_).subspan(first, used_ - first);
  }

  void give_back(SlotState* slot) {
    const std::lock_guard lock(mutex_);
    free_.push_back(slot);
    changed_.notify_all();
  }

  std::size_t number_of(const SlotState* slot) const {
    return static_cast<std::size_t>(slot - slots_.data());
  }

  StreamRef stream(const SlotState* slot, int device, Carrier carrier) {
    const std::size_t index = static_cast<std::size_t>(carrier) +
                              (carrier == Carrier::kernel ? number_of(slot) % kernel_streams : 0);
    const std::lock_guard lock(mutex_);
    detail::SureVector<StreamRef>& streams = streams_[device];
    while (streams.size() <= index) {
      streams.push_back(backend().create_stream(device, detail::Priority::high));
    }
    return streams[index];
  }

  Congestion& congestion(int device) { return congestion_.at(static_cast<std::size_t>(device)); }

  /// Held while slots are made ahead, so that another job waits for them and doesn't make its own.
  std::mutex making;

 private:
  bool has_slot() const { return !free_.empty() || used_ < max_slots; }
  /// Beyond those for the threads that wait. If newcomers queued behind those anyway, the queue
  /// would never end, and each turn would cost the waking of a thread.
  bool has_spare_slot() const { return free_.size() + max_slots - used_ > tickets_ - served_; }

  /// A thread keeps to two slots of its own where it can: it fills one while the GPU reads the
  /// other. Their lines then stay in the caches, which saves two thirds of the memory traffic.
  SlotState* pick() {
    const std::thread::id thread = std::this_thread::get_id();
    const auto is_own = [&](const SlotState* slot) { return slot->user == thread; };
    auto choice = std::find_if(free_.begin(), free_.end(), is_own);
    const bool has_own =
        choice != free_.end() && (std::any_of(choice + 1, free_.end(), is_own) ||
                                  !(*choice)->pending || backend().done(*(*choice)->pending));
    if (!has_own) {
      if (used_ < max_slots) {
        free_.insert(free_.begin(), &slots_.at(used_++));
      }
      choice = free_.begin();
    }
    SlotState* const slot = *choice;
    free_.erase(choice);
    slot->user = thread;
    return slot;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::array<SlotState, max_slots> slots_;
  std::size_t used_ = 0;
  std::vector<SlotState*> free_;  // Longest free first.
  std::uint64_t tickets_ = 0;
  std::uint64_t served_ = 0;
  detail::SureMap<int, detail::SureVector<StreamRef>> streams_;
  std::vector<Congestion> congestion_;  // By GPU.
};

Staging& staging() {
  static auto* const instance = new Staging;  // Copies work during exit.
  return *instance;
}

}  // namespace

Slot Slot::acquire(int device) { return ready(staging().take(), device); }

std::optional<Slot> Slot::try_acquire(int device) {
  SlotState* const state = staging().try_take();
  return state != nullptr ? std::optional(ready(state, device)) : std::nullopt;
}

void Slot::make_ahead(std::size_t count, int device) {
  if (count <= 2) {
    return;
  }
  const std::lock_guard lock(staging().making);
  const std::span<SlotState> fresh = staging().take_new(count);
  if (fresh.empty()) {
    return;
  }
  // After a failure, each slot's first user tries again, and reports the error.
  detail::attempt([&] {
    std::byte* const data =
        memory::map_pinned(fresh.size() * slot_bytes, device, memory::InChildren::absent);
    for (std::size_t at = 0; data != nullptr && at < fresh.size(); ++at) {
      fresh[at].data = data + at * slot_bytes;
    }
    for (SlotState& state : fresh) {
      state.events.emplace(device, backend().create_event(device));
      staging().stream(&state, device, Carrier::kernel);
    }
  });
  for (SlotState& state : fresh) {
    staging().give_back(&state);
  }
}

Slot Slot::ready(SlotState* state, int device) {
  Slot slot(state, device);
  if (state->data == nullptr) {
    state->data = memory::map_pinned(slot_bytes, device, memory::InChildren::absent);
    if (state->data == nullptr) {
      throw OutOfMemoryError("pinned: can't allocate a staging buffer: the system won't pin more");
    }
  }
  if (!state->events.contains(device)) {
    state->events.emplace(device, backend().create_event(device));
  }
  // Only an upload leaves its work for the next user to wait for.
  if (const auto earlier = state->pending) {
    const auto from = Congestion::Clock::now();
    slot.wait();
    if (state->by_kernel) {
      congestion_of(earlier->device).note_wait(from, Congestion::Clock::now());
    }
  }
  return slot;
}

Slot::Slot(Slot&& other) noexcept
    : state_(std::exchange(other.state_, nullptr)),
      stream_(other.stream_),
      submitted_(other.submitted_) {}

Slot::~Slot() {
  if (state_ == nullptr) {
    return;
  }
  if (!submitted_ && stream_.handle != nullptr) {  // An error left work with no event after it.
    detail::attempt([&] { backend().synchronize(stream_); });
  }
  staging().give_back(state_);
}

std::byte* Slot::data() const { return state_->data; }

std::size_t Slot::number() const { return staging().number_of(state_); }

StreamRef Slot::choose_stream(Carrier carrier) {
  stream_ = staging().stream(state_, stream_.device, carrier);
  state_->by_kernel = carrier == Carrier::kernel;
  return stream_;
}

void Slot::submit(StagedWork& work) {
  const EventRef event = state_->events.at(stream_.device);
  backend().record(event, stream_);
  state_->pending = event;
  submitted_ = true;
  work.latest_.at(staging().number_of(state_)) = {state_, state_->waits, event};
}

void Slot::wait() {
  if (state_->pending) {
    backend().synchronize(*state_->pending);
    state_->pending.reset();
    ++state_->waits;
  }
}

Congestion& congestion_of(int device) { return staging().congestion(device); }

StagedWork::~StagedWork() {
  // A second try, as one failed call needn't mean that the GPU has stopped.
  static_cast<void>(detail::attempt([&] { finish(); }) || detail::attempt([&] { finish(); }));
}

// If a slot's next user has come meanwhile, it has waited for our work itself.
void StagedWork::finish() {
  std::exception_ptr error;
  for (Use& use : latest_) {
    try {
      if (use.slot != nullptr && use.slot->waits == use.number) {
        backend().synchronize(use.end);
      }
      use = {};
    } catch (...) {  // The others' work may still write memory that the caller is about to free.
      error = std::current_exception();
    }
  }
  if (error) {
    std::rethrow_exception(error);
  }
}

}  // namespace tonnage::transfer
