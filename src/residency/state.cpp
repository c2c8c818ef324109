#include "residency/state.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/process.hpp>
#include <tonnage/interop/text.hpp>

#include "core/stream_state.hpp"
#include "residency/settle.hpp"
#include "storage/body.hpp"

namespace tonnage::residency {

State::State(std::vector<Weight> weights, const ResidencyOptions& options)
    : device(detail::resolve(options.device)), watches_(weights.size()), held_(weights.size()) {
  const bool is_share = options.pin_share >= 0 && options.pin_share <= 1;  // A NaN is none.
  if (device == Device::pinned() || !is_share) {
    throw ValueError("a Residency is for a GPU or cpu, and its pin_share is from 0 to 1");
  }
  std::size_t decoded = 0;
  homes_.reserve(weights.size());
  for (Weight& weight : weights) {
    const Need need = homes_.emplace_back(std::move(weight)).need();
    all_bytes_ = detail::checked_bytes(all_bytes_ + need.stored);
    decoded = std::max(decoded, need.decoded);
  }
  pool_ = Pool::create(device);
  decoded_pool_ = Pool::create(device);
  const bool is_compressed = std::ranges::any_of(homes_, &Home::is_compressed);
  if (!options.budget || (all_bytes_ + decoded <= *options.budget && !is_compressed)) {
    settle_on_device(homes_, pool_);
    peak_bytes_ = all_bytes_;
    return;
  }
  copies_ = std::make_unique<Copies>(homes_, pool_, watches_);
  settle_within_budget(homes_, device, options, *copies_);
  planner_ = std::make_unique<Planner>(needs_of(homes_), *options.budget, *copies_);
}

State::~State() {
  if (process_ != getpid()) {  // A fetch that was under way at the fork would never end here.
    static_cast<void>(copies_.release());  // NOLINT(*-unused-return-value)
    return;
  }
  for (const Stream& stream : readers_) {
    for (const Home& home : homes_) {
      if (!detail::attempt([&] { home.storage_on(device)->record_stream(stream); })) {
        detail::attempt([&] { stream.synchronize(); });
      }
    }
  }
}

const Home& State::home(std::size_t weight) const {
  if (weight >= homes_.size()) {
    throw IndexError(fmt::format("there is no weight {} among {}", weight, homes_.size()));
  }
  return homes_[weight];
}

Stream State::order_for(const Stream& stream) const {
  if (stream && device.is_cuda() && stream.device() != device) {
    throw ValueError(fmt::format("the weights are for {}, but the stream belongs to {}",
                                 device.name(), stream.device().name()));
  }
  return !device.is_cuda() ? Stream() : stream ? stream : Stream::legacy(device);
}

Storage State::hold(std::size_t weight, const Stream& order) {
  const std::size_t decoded = home(weight).need().decoded;
  std::unique_lock lock = enter(order);
  drop_decoded();
  count_decoded(decoded_bytes_ + decoded);
  try {
    Storage stored = planner_ ? fetch(weight, order, lock) : *homes_[weight].storage_on(device);
    if (!planner_ && detail::capturing(order)) {
      stored.record_stream(order);  // So the graph keeps the memory alive.
    }
    ++held_[weight];
    note_peak();
    return stored;
  } catch (...) {
    count_decoded(decoded_bytes_ - decoded);
    throw;
  }
}

void State::let_go(std::size_t weight, const Stream& order) {
  const Home& of_weight = home(weight);
  const std::lock_guard lock(mutex_);
  if (held_[weight] == 0) {
    throw StateError(fmt::format("weight {} is released more often than it was acquired",
                                 detail::quote(of_weight.name)));
  }
  --held_[weight];
  count_decoded(decoded_bytes_ - of_weight.need().decoded);
  if (planner_) {
    planner_->leave(weight);
    fetch_ahead(order);
  }
}

Storage State::allocate_decoded(std::size_t weight, const Stream& order) {
  const Home& of_weight = home(weight);
  const Storage memory(of_weight.packing->size(), of_weight.dtype, decoded_pool_, order);
  Storage view = memory.view(of_weight.dtype);
  const std::lock_guard lock(mutex_);
  decoded_.push_back({weight, memory, order});
  decoded_bytes_ += of_weight.need().decoded;  // The hold, which has made its room, ends next.
  return view;
}

void State::release_decoded(std::size_t weight, const Stream& order) {
  const Home& of_weight = home(weight);
  const std::lock_guard lock(mutex_);
  const auto held = std::ranges::find_if(
      decoded_, [&](const Decoded& each) { return each.weight == weight && each.is_held; });
  if (held == decoded_.end()) {
    throw StateError(fmt::format("weight {} is released more often than it was acquired",
                                 detail::quote(of_weight.name)));
  }
  held->is_held = false;
  drop_decoded();
  if (planner_) {
    fetch_ahead(order);
  }
}

bool State::reads_rows_at_home(std::size_t weight, std::size_t count, const Stream& order) {
  const Home& of_weight = home(weight);
  if (!planner_ || !of_weight.is_table || of_weight.shape.empty()) {
    return false;
  }
  const std::unique_lock lock = enter(order);
  if (planner_->is_scheduled(weight)) {
    return false;
  }
  rows_bytes_ += count * (of_weight.link_bytes / std::max<std::size_t>(of_weight.shape[0], 1));
  return true;
}

void State::expect(std::span<const std::size_t> chosen, const Stream& order) {
  for (const std::size_t weight : chosen) {
    if (const auto& layer = home(weight).expert_layer;
        !layer || layer != homes_[chosen[0]].expert_layer) {
      throw ValueError(fmt::format("expect takes experts of one layer, and weight {} is not such",
                                   detail::quote(homes_[weight].name)));
    }
  }
  if (planner_) {
    const std::unique_lock lock = enter(order);
    planner_->expect(chosen);
    fetch_ahead(order);
  }
}

void State::watch(std::size_t weight, const Stream& order) {
  const bool is_decoded = home(weight).packing != nullptr;
  if (!planner_) {
    return;
  }
  const std::unique_lock lock = enter(order);
  if (!is_decoded) {
    copies_->watch(weight, order);
    return;
  }
  for (Decoded& each : decoded_) {
    if (each.weight == weight && each.is_held && each.stream == order) {
      watches_.begin(weight, each.memory, order);
      each.is_watched = true;
    }
  }
}

bool State::was_written(std::size_t weight) {
  home(weight);
  if (!planner_) {
    return false;
  }
  const std::unique_lock lock = enter({});
  drop_decoded();
  return watches_.was_written(weight);
}

void State::discard(std::size_t weight) {
  home(weight);
  if (planner_) {
    const std::unique_lock lock = enter({});
    drop_decoded(weight);
    planner_->forget(weight);
  }
}

Packed State::packed(std::size_t weight, bool pins) {
  const std::lock_guard lock(mutex_);
  if (!home(weight).packing || planner_) {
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

ResidencyUsage State::usage() {
  const std::lock_guard lock(mutex_);
  ResidencyUsage usage{.peak_bytes = peak_bytes_};
  if (planner_) {
    usage.fetched_bytes = copies_->fetched_bytes() + rows_bytes_;
    usage.expert_hits = planner_->experts().hits();
    usage.expert_misses = planner_->experts().misses();
  }
  for (std::size_t weight = 0; weight < homes_.size(); ++weight) {
    const Home& home = homes_[weight];
    usage.resident_bytes += !planner_ || planner_->stays(weight) ? home.need().stored : 0;
    usage.pinned_bytes += home.is_pinned() ? home.bytes : 0;
  }
  return usage;
}

std::unique_lock<std::mutex> State::enter(const Stream& order) {
  if (planner_) {
    if (process_ != getpid()) {
      throw StateError("these weights are streamed by the process that this one was forked from");
    }
    detail::refuse_capture(order, "the fetch of a weight that doesn't fit the budget");
  }
  std::unique_lock lock(mutex_);
  if (!planner_ && order && std::ranges::count(readers_, order) == 0) {
    // It lets go of the streams that are idle, and that the program can give no more work.
    std::erase_if(readers_, [](const Stream& stream) {
      const auto& state = detail::StreamAccess::state(stream);
      return (state->forgotten || (state->owned && state.use_count() == 1)) &&
             !detail::capturing(stream) && stream.idle();
    });
    readers_.push_back(order);
  }
  return lock;
}

Storage State::fetch(std::size_t weight, const Stream& order, std::unique_lock<std::mutex>& lock) {
  copies_->follow(order);
  planner_->enter(weight);
  try {
    detail::attempt([&] { planner_->prefetch(); });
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
    planner_->leave(weight);
    if (!planner_->is_held(weight)) {
      detail::attempt([&] { planner_->forget(weight); });
    }
    throw;
  }
}

// A fetch that fails here fails again, and is reported, when its weight is acquired.
void State::fetch_ahead(const Stream& order) {
  detail::attempt([&] {
    if (process_ == getpid() && !detail::capturing(order)) {
      copies_->follow(order);
      planner_->prefetch();
    }
  });
  note_peak();
}

void State::drop_decoded(std::optional<std::size_t> even_if_viewed) {
  for (auto next = decoded_.begin(); next != decoded_.end();) {
    const auto each = next++;
    if (each->is_held ||
        (each->weight != even_if_viewed && detail::Lease::body_of(each->memory).leases > 0)) {
      continue;
    }
    if (each->is_watched && (!each->stream || each->stream.accepts_work())) {
      watches_.end(each->weight, each->memory, each->stream);
    }
    count_decoded(decoded_bytes_ - homes_[each->weight].need().decoded);
    decoded_.erase(each);
  }
}

void State::count_decoded(std::size_t bytes) {
  decoded_bytes_ = bytes;
  if (planner_) {
    planner_->set_decoded(bytes);
  }
}

void State::note_peak() {
  const std::size_t stored = planner_ ? planner_->present_bytes() : all_bytes_;
  peak_bytes_ = std::max(peak_bytes_, stored + decoded_bytes_);
}

}  // namespace tonnage::residency
