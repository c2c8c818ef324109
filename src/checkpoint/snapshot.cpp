#include "checkpoint/snapshot.hpp"

#include <numeric>
#include <set>
#include <tonnage/interop/sizes.hpp>

#include "memory/page_sources.hpp"
#include "memory/pool.hpp"
#include "transfer/run.hpp"

namespace tonnage::checkpoint {
namespace {

std::size_t room_on_gpu(std::size_t bytes) { return detail::round_up(bytes, 256); }

std::size_t bytes_in(const detail::Elements& elements) {
  return elements.size * element_size(elements.side.dtype);
}

}  // namespace

std::vector<CopyPlace> plan_snapshot(std::span<const SnapshotSource> sources,
                                     SnapshotBudget budget) {
  const auto take = [&](std::size_t& share, std::size_t bytes) {
    const bool fits = bytes <= share && bytes <= budget.in_all;
    share -= fits ? bytes : 0;
    budget.in_all -= fits ? bytes : 0;
    return fits;
  };
  std::vector<CopyPlace> places(sources.size(), CopyPlace::none);
  for (const Lifetime turn : {Lifetime::of_the_call, Lifetime::lent}) {
    for (std::size_t at = 0; at < sources.size(); ++at) {
      const auto& [bytes, device, lifetime] = sources[at];
      if (lifetime != turn) {
        continue;
      }
      if (device.is_cuda() && bytes != 0 && take(budget.gpus[device.index()], room_on_gpu(bytes))) {
        places[at] = CopyPlace::gpu;
      } else if ((turn == Lifetime::lent || !budget.prefers_file) && take(budget.host, bytes)) {
        places[at] = CopyPlace::host;
      }
    }
  }
  return places;
}

Snapshot::Snapshot(SavedElements sources, std::vector<Lifetime> lifetimes,
                   std::vector<std::size_t> order, SnapshotBudget budget, const Stream& stream)
    : elements_(std::move(sources)), lifetimes_(std::move(lifetimes)), order_(std::move(order)) {
  transfer::Batch batch;
  places_ = plan(budget);
  while (const std::optional<Device> full = allocate_on_gpus(batch)) {
    budget.gpus[full->index()] = 0;
    places_ = plan(budget);
  }
  add_host_copies(Lifetime::of_the_call, batch);
  transfer::run(transfer::plan_here(std::move(batch), stream), {{stream}});
}

// What doesn't fit is written at once, with all that precedes it. So the file's end is copied
// first.
std::vector<CopyPlace> Snapshot::plan(const SnapshotBudget& budget) const {
  std::vector<std::size_t> turns(order_.rbegin(), order_.rend());
  if (turns.empty()) {
    turns.resize(elements_.size());
    std::iota(turns.begin(), turns.end(), 0);
  }
  std::vector<SnapshotSource> sources;
  for (const std::size_t at : turns) {
    const detail::Elements& source = elements_[at].value();
    sources.push_back({bytes_in(source), source.side.device, lifetimes_[at]});
  }
  const std::vector<CopyPlace> in_turn = plan_snapshot(sources, budget);
  std::vector<CopyPlace> places(turns.size());
  for (std::size_t turn = 0; turn < turns.size(); ++turn) {
    places[turns[turn]] = in_turn[turn];
  }
  return places;
}

// A pool of its own stays out of the program's figures and limits, and a block with addresses of
// its own is mapped in one call, and goes back to the system as soon as it is freed.
std::optional<Device> Snapshot::allocate_on_gpus(transfer::Batch& batch) {
  on_gpus_.clear();
  std::map<int, std::size_t> used;
  std::vector<std::size_t> offsets(places_.size());
  for (std::size_t at = 0; at < places_.size(); ++at) {
    if (places_[at] == CopyPlace::gpu) {
      std::size_t& end = used[elements_[at].value().side.device.index()];
      offsets[at] = std::exchange(end, end + room_on_gpu(bytes_in(elements_[at].value())));
    }
  }
  for (const auto& [index, bytes] : used) {
    const Device gpu = Device::cuda(index);
    try {
      on_gpus_.try_emplace(index, memory::PagePool::create(gpu, {}, memory::pages_for(gpu)), bytes,
                           Stream(gpu), memory::Room{bytes + 1});
    } catch (const OutOfMemoryError&) {
      return gpu;
    }
  }
  for (std::size_t at = 0; at < places_.size(); ++at) {
    if (places_[at] == CopyPlace::gpu) {
      const detail::Elements& source = elements_[at].value();
      const Device gpu = source.side.device;
      add_copy(
          at,
          Span(on_gpus_.at(gpu.index()).data() + offsets[at], source.size, source.side.dtype, gpu),
          batch);
    }
  }
  return std::nullopt;
}

void Snapshot::add_host_copies(Lifetime lifetime, transfer::Batch& batch) {
  for (std::size_t at = 0; at < places_.size(); ++at) {
    if (places_[at] == CopyPlace::host && lifetimes_[at] == lifetime) {
      const detail::Elements& source = elements_[at].value();
      add_copy(at, on_host_.emplace_back(source.size, source.side.dtype).span(), batch);
    }
  }
}

void Snapshot::add_copy(std::size_t source, const Span& copy, transfer::Batch& batch) {
  batch.add(detail::Elements(copy), elements_[source].value());
  elements_[source].emplace(copy);
  lifetimes_[source] = Lifetime::of_the_job;
}

void Snapshot::copy_lent(const transfer::Context& context) {
  transfer::Batch batch;
  add_host_copies(Lifetime::lent, batch);
  transfer::run(transfer::plan_here(std::move(batch)), context);
}

transfer::Preparation Snapshot::prepare_for_lent() const {
  transfer::Preparation preparation;
  std::set<int> followed;
  for (std::size_t at = 0; at < elements_.size(); ++at) {
    if (lifetimes_[at] == Lifetime::lent) {
      const detail::Side& side = elements_[at].value().side;
      preparation.keep_awake(side.start);
      if (side.device.is_cuda() && followed.insert(side.device.index()).second) {
        preparation.earlier_work.emplace_back(Stream::legacy(side.device));
      }
    }
  }
  return preparation;
}

SavedElements Snapshot::take(Lifetime lifetime) {
  bool is_due = false;
  for (std::size_t turn = order_.size(); turn-- > 0;) {
    Lifetime& own = lifetimes_[order_[turn]];
    is_due = is_due || own == lifetime;
    own = is_due ? lifetime : own;
  }
  SavedElements taken(elements_.size());
  for (std::size_t at = 0; at < elements_.size(); ++at) {
    if (lifetimes_[at] == lifetime) {
      taken[at] = std::exchange(elements_[at], std::nullopt);
    }
  }
  return taken;
}

}  // namespace tonnage::checkpoint
