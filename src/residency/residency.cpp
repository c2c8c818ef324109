// The public calls of a Residency. They tie the homes, the schedule and the copies together.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/process.hpp>
#include <tonnage/interop/residency_access.hpp>
#include <tonnage/interop/text.hpp>

#include "core/stream_state.hpp"
#include "memory/host_budget.hpp"
#include "residency/copies.hpp"
#include "storage/dequantize.hpp"
#include "storage/operands.hpp"

namespace tonnage {
namespace residency {
namespace {

/// Allocators round a block's size up to a multiple of this.
constexpr std::size_t allocation_unit = 512;

std::size_t stored_size(const Home& home) { return detail::round_up(home.bytes, allocation_unit); }

/// What the weight's numbers take beside its stored form.
std::size_t decoded_size(const Home& home) {
  return home.packing ? detail::round_up(detail::byte_size(home.packing->size(), home.dtype),
                                         allocation_unit)
                      : 0;
}

std::vector<Weight> weights_of(const Checkpoint& checkpoint) {
  std::vector<Weight> weights;
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    weights.push_back({tensor.name, checkpoint});
  }
  return weights;
}

}  // namespace

class State {
 public:
  State(std::vector<Weight> weights, const ResidencyOptions& options)
      : device(detail::resolve(options.device)) {
    const bool is_share = options.pin_share >= 0 && options.pin_share <= 1;
    if (device == Device::pinned() || !is_share) {
      throw ValueError("a Residency is for a GPU or cpu, and its pin_share is from 0 to 1");
    }
    std::vector<std::size_t> sizes;
    std::size_t decoded = 0;
    for (Weight& weight : weights) {
      sizes.push_back(stored_size(homes_.emplace_back(std::move(weight))));
      all_bytes_ = detail::checked_bytes(all_bytes_ + sizes.back());
      decoded = std::max(decoded, decoded_size(homes_.back()));
    }
    held_.resize(homes_.size());
    pool_ = Pool::create(device);
    if (!options.budget || all_bytes_ + decoded <= *options.budget) {
      bring_all();
      return;
    }
    const Home& largest = *std::ranges::max_element(homes_, {}, stored_size);
    if (const std::size_t least = stored_size(largest) + decoded; *options.budget < least) {
      throw ValueError(
          fmt::format("a budget of {} bytes is too small: weight {} needs {}{}; the least budget "
                      "that works is {}",
                      *options.budget, detail::quote(largest.name), stored_size(largest),
                      decoded != 0 ? fmt::format(", and decoding {}", decoded) : "", least));
    }
    copies_ = std::make_unique<Copies>(homes_, pool_);
    schedule_ = std::make_unique<Schedule>(std::move(sizes), *options.budget - decoded, *copies_);
    if (device.is_cuda()) {
      pin(options.pin_share * static_cast<double>(detail::spare_host_bytes()));
    }
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  ~State() {
    if (process_ != getpid()) {  // A fetch that was under way at the fork would never end here.
      static_cast<void>(copies_.release());  // NOLINT(*-unused-return-value)
      return;
    }
    for (const Stream& stream : readers_) {
      for (const Home& home : homes_) {
        detail::attempt([&] { home.storage_on(device)->record_stream(stream); });
      }
    }
  }

  const Home& home(std::size_t weight) const {
    if (weight >= homes_.size()) {
      throw IndexError(fmt::format("there is no weight {} among {}", weight, homes_.size()));
    }
    return homes_[weight];
  }

  /// The stream for a call's work. It is empty only if the device is the host.
  Stream order_for(const Stream& stream) const {
    if (stream && device.is_cuda() && stream.device() != device) {
      throw ValueError(fmt::format("the weights are for {}, but the stream belongs to {}",
                                   device.name(), stream.device().name()));
    }
    return !device.is_cuda() ? Stream() : stream ? stream : Stream::legacy(device);
  }

  /// Holds a weight, and gives its stored form, ready for the stream.
  Storage hold(std::size_t weight, const Stream& order) {
    const Home& of_weight = home(weight);
    std::unique_lock lock = enter(order);
    Storage stored = schedule_ ? fetch(weight, order, lock) : *of_weight.storage_on(device);
    if (!schedule_ && detail::capturing(order)) {
      stored.record_stream(order);  // So the graph keeps the memory alive.
    }
    ++held_[weight];
    decoded_bytes_ += decoded_size(of_weight);
    note_peak();
    return stored;
  }

  void let_go(std::size_t weight, const Stream& order) {
    const Home& of_weight = home(weight);
    const std::lock_guard lock(mutex_);
    if (held_[weight] == 0) {
      throw StateError(fmt::format("weight {} is released more often than it was acquired",
                                   detail::quote(of_weight.name)));
    }
    --held_[weight];
    decoded_bytes_ -= decoded_size(of_weight);
    if (schedule_) {
      schedule_->leave(weight);
      // A fetch that fails here fails again, and is reported, when its weight is acquired.
      detail::attempt([&] {
        if (process_ == getpid() && !detail::capturing(order)) {
          copies_->follow(order);
          schedule_->prefetch();
        }
      });
      note_peak();
    }
  }

  /// Calls `work` with the schedule and the copies, if weights are streamed at all.
  template <class Work>
  void if_streaming(std::size_t weight, const Work& work) {
    home(weight);
    if (schedule_) {
      refuse_forked_child();
      const std::lock_guard lock(mutex_);
      work(*schedule_, *copies_);
    }
  }

  Packed packed(std::size_t weight, bool pins) {
    const std::lock_guard lock(mutex_);
    if (!home(weight).packing || schedule_) {
      throw TypeError(fmt::format("weight {} isn't packed on the device for good",
                                  detail::quote(homes_[weight].name)));
    }
    Home* const moved = &homes_[weight];
    if (pins && !device.is_cuda() && !moved->is_pinned()) {
      Home::move({&moved, 1}, default_pool(Device::pinned()), true);
      pool_->trim();
    }
    return {*moved->storage_on(device), moved->packing};
  }

  ResidencyUsage usage() {
    const std::lock_guard lock(mutex_);
    ResidencyUsage usage{.peak_bytes = peak_bytes_,
                         .fetched_bytes = schedule_ ? schedule_->fetched_bytes() : 0};
    for (std::size_t weight = 0; weight < homes_.size(); ++weight) {
      const Home& home = homes_[weight];
      usage.resident_bytes += !schedule_ || schedule_->stays(weight) ? stored_size(home) : 0;
      usage.pinned_bytes += home.is_pinned() ? home.bytes : 0;
    }
    return usage;
  }

  const std::shared_ptr<Pool>& pool() const { return pool_; }

  const Device device;

 private:
  void bring_all() {
    std::vector<Home*> elsewhere;
    std::size_t bytes = 0;
    for (Home& home : homes_) {
      if (home.storage_on(device) == nullptr) {
        elsewhere.push_back(&home);
        bytes += home.bytes;
      }
    }
    if (!device.is_cuda()) {
      memory::require_host_memory(bytes, "keeping the weights");
    }
    Home::move(elsewhere, pool_, false);
    peak_bytes_ = all_bytes_;
  }

  /// The weights that stream come first, as the residents are fetched only once.
  void pin(double room) {
    std::vector<Home*> chosen;
    for (const bool stays : {false, true}) {
      for (std::size_t weight = 0; weight < homes_.size(); ++weight) {
        Home& home = homes_[weight];
        const auto bytes = static_cast<double>(home.bytes);
        if (home.is_in_files() && schedule_->stays(weight) == stays && bytes <= room) {
          chosen.push_back(&home);
          room -= bytes;
        }
      }
    }
    if (!chosen.empty()) {
      Home::move(chosen, Pool::create(Device::pinned()), true);
    }
  }

  /// Lets go of the streams that are idle, and that the program can give no more work.
  void drop_finished_readers() {
    std::erase_if(readers_, [](const Stream& stream) {
      const auto& state = detail::StreamAccess::state(stream);
      return (state->forgotten || (state->owned && state.use_count() == 1)) &&
             !detail::capturing(stream) && stream.idle();
    });
  }

  void refuse_forked_child() const {
    if (process_ != getpid()) {
      throw StateError("these weights are streamed by the process that this one was forked from");
    }
  }

  std::unique_lock<std::mutex> enter(const Stream& order) {
    if (schedule_) {
      refuse_forked_child();
      detail::refuse_capture(order, "the fetch of a weight that doesn't fit the budget");
    }
    std::unique_lock lock(mutex_);
    if (!schedule_ && order && std::ranges::count(readers_, order) == 0) {
      drop_finished_readers();
      readers_.push_back(order);
    }
    return lock;
  }

  Storage fetch(std::size_t weight, const Stream& order, std::unique_lock<std::mutex>& lock) {
    copies_->follow(order);
    schedule_->enter(weight);
    try {
      detail::attempt([&] { schedule_->prefetch(); });
      note_peak();
      // Meanwhile another thread may discard the copy, and fetch a new one.
      for (Lanes::Ticket done, pending; (pending = copies_->pending(weight)) && pending != done;
           done = pending) {
        lock.unlock();
        copies_->wait_for(pending);
        lock.lock();
      }
      return copies_->take(weight, order);
    } catch (...) {
      if (!lock) {
        lock.lock();
      }
      schedule_->leave(weight);
      if (!schedule_->is_held(weight)) {
        detail::attempt([&] { schedule_->forget(weight); });
      }
      throw;
    }
  }

  void note_peak() {
    const std::size_t stored = schedule_ ? schedule_->present_bytes() : all_bytes_;
    peak_bytes_ = std::max(peak_bytes_, stored + decoded_bytes_);
  }

  const pid_t process_ = getpid();
  std::vector<Home> homes_;
  std::size_t all_bytes_ = 0;
  std::shared_ptr<Pool> pool_;

  std::mutex mutex_;
  /// Both are null if every weight's home is the device.
  std::unique_ptr<Copies> copies_;
  std::unique_ptr<Schedule> schedule_;
  /// The streams that have read those homes, and that their memory must outlast.
  std::vector<Stream> readers_;
  std::vector<std::size_t> held_;
  std::size_t decoded_bytes_ = 0;
  std::size_t peak_bytes_ = 0;
};

namespace {

/// Holds a weight for a scope.
class Holding {
 public:
  Holding(State& state, std::size_t weight, const Stream& stream)
      : order(state.order_for(stream)),
        stored(state.hold(weight, order)),
        home(state.home(weight)),
        state_(&state),
        weight_(weight) {}
  Holding(const Holding&) = delete;
  Holding& operator=(const Holding&) = delete;
  ~Holding() {
    stored.reset();  // The release may need its room.
    if (state_ != nullptr) {
      detail::attempt([&] { state_->let_go(weight_, order); });
    }
  }

  /// Leaves the release to the caller.
  void keep() { state_ = nullptr; }
  detail::PackedBlock block() const {
    return {*home.packing, detail::address(stored->data()), stored->device()};
  }
  Array numbers() const { return {stored->view(home.dtype), home.shape}; }

  const Stream order;
  std::optional<Storage> stored;
  const Home& home;

 private:
  State* state_;
  std::size_t weight_;
};

}  // namespace
}  // namespace residency

using residency::Copies;
using residency::Holding;
using residency::Schedule;

Residency::Residency(std::vector<Weight> weights, const ResidencyOptions& options)
    : state_(std::make_unique<residency::State>(std::move(weights), options)) {}

Residency::Residency(const Checkpoint& checkpoint, const ResidencyOptions& options)
    : Residency(residency::weights_of(checkpoint), options) {}

Residency::~Residency() = default;

Array Residency::acquire(std::size_t weight, const Stream& stream) {
  Holding held(*state_, weight, stream);
  const residency::Home& home = held.home;
  Array numbers =
      home.packing
          ? Array(Storage(home.packing->size(), home.dtype, state_->pool(), held.order), home.shape)
          : held.numbers();
  if (home.packing) {
    const Span dst(numbers.data(), numbers.size(), home.dtype, state_->device);
    decode_in_place(held.block(), dst, {}, held.order);
  }
  transfer::wait_for(stream ? Stream() : held.order);
  held.keep();
  return numbers;
}

void Residency::release(std::size_t weight, const Stream& stream) {
  state_->let_go(weight, state_->order_for(stream));
}

void Residency::read(std::size_t weight, const Operand& dst, const std::optional<Operand>& rows,
                     const Stream& stream) {
  Holding held(*state_, weight, stream);
  transfer::wait_for(stream ? Stream() : held.order);
  if (held.home.packing) {
    dequantize_into(dst, Packed(*held.stored, held.home.packing), rows, stream);
  } else {
    rows ? gather(dst, held.numbers(), *rows, stream) : copy(dst, held.numbers(), stream);
  }
}

ResidencyUsage Residency::usage() const { return state_->usage(); }

namespace detail {

void ResidencyAccess::decode(Residency& residency, std::size_t weight, const Span& dst,
                             const std::optional<Span>& rows, const Stream& stream) {
  Holding held(*residency.state_, weight, stream);
  if (!held.home.packing) {
    throw TypeError(fmt::format("weight {} is not packed", quote(held.home.name)));
  }
  decode_in_place(held.block(), dst, rows, held.order);
}

Packed ResidencyAccess::packed(Residency& residency, std::size_t weight, bool pins) {
  return residency.state_->packed(weight, pins);
}

void ResidencyAccess::watch(Residency& residency, std::size_t weight, const Stream& stream) {
  const Stream order = residency.state_->order_for(stream);
  residency.state_->if_streaming(
      weight, [&](Schedule& /*schedule*/, Copies& copies) { copies.watch(weight, order); });
}

bool ResidencyAccess::was_written(Residency& residency, std::size_t weight) {
  bool was_written = false;
  residency.state_->if_streaming(weight, [&](Schedule& /*schedule*/, Copies& copies) {
    was_written = copies.was_written(weight);
  });
  return was_written;
}

void ResidencyAccess::discard(Residency& residency, std::size_t weight) {
  residency.state_->if_streaming(
      weight, [&](Schedule& schedule, Copies& /*copies*/) { schedule.forget(weight); });
}

}  // namespace detail
}  // namespace tonnage
