#include "residency/expert_cache.hpp"

#include <algorithm>
#include <utility>

namespace tonnage::residency {
namespace {

/// A visit that uses this share of a layer is taken for a long prompt's.
constexpr double dense_share = 0.75;
/// The link then works this many layers ahead.
constexpr std::size_t horizon_layers = 2;

}  // namespace

ExpertCache::ExpertCache(std::span<const std::size_t> sizes, const Layers& layers,
                         Schedule::Memory& memory)
    : sizes_(sizes), memory_(memory), entries_(sizes.size()) {
  for (const auto& [number, weights] : layers) {
    std::size_t bytes = 0;
    for (const std::size_t weight : weights) {
      entries_[weight].layer = layers_.size();
      bytes += sizes[weight];
    }
    layers_.push_back(weights);
    horizon_bytes_ = std::max(horizon_bytes_, horizon_layers * bytes);
  }
}

void ExpertCache::set_room(std::size_t bytes) {
  room_ = bytes;
  make_room(0, true);
}

void ExpertCache::expect(std::span<const std::size_t> chosen) {
  if (chosen.empty()) {
    return;
  }
  visit(entries_[chosen[0]].layer);
  for (const std::size_t weight : chosen) {
    count_use(weight);
  }
  was_dense_ = false;  // This visit's own choice is known, and so counts alone.
  wanted_.clear();
  for (auto next = awaited_.begin(); next != awaited_.end();) {
    if (const std::size_t weight = *next++; !is_dense_ || entries_[weight].layer == layer_) {
      put(weight, idle_, idle_.begin());
    }
  }
  if (is_dense_) {
    expect_later_layers();
  }
  std::for_each(chosen.rbegin(), chosen.rend(), [&](std::size_t weight) {
    entries_[weight].line != nullptr ? put(weight, awaited_, awaited_.begin())
                                     : wanted_.push_front(weight);
  });
}

void ExpertCache::enter(std::size_t weight) {
  Entry& entry = entries_[weight];
  if (entry.layer != layer_) {
    visit(entry.layer);
  }
  const bool was_known_dense = is_dense_;
  count_use(weight);
  if (is_dense_ && !was_known_dense) {
    expect_later_layers();
  }
  if (entry.line == nullptr) {
    make_room(sizes_[weight], true);
    fetch(weight);
  }
  put(weight, idle_, is_dense_ || was_dense_ ? idle_.begin() : idle_.end());
  ++(std::exchange(entry.is_new, false) ? misses_ : hits_);
  ++entry.holds;
}

void ExpertCache::prefetch() {
  for (; !wanted_.empty(); wanted_.pop_front()) {
    const std::size_t weight = wanted_.front();
    const Entry& entry = entries_[weight];
    const bool is_done =
        entry.layer == layer_ && entry.line == &idle_ && !entry.is_new && entry.visit == visit_;
    if (is_done || (entry.layer != layer_ && !is_later(entry.layer))) {
      continue;
    }
    if (entry.line == nullptr) {
      if (ahead_bytes_ >= horizon_bytes_ || !make_room(sizes_[weight], false)) {
        return;
      }
      fetch(weight);
    }
    put(weight, awaited_, awaited_.end());
  }
}

void ExpertCache::forget(std::size_t weight) {
  if (Entry& entry = entries_[weight]; entry.line != nullptr) {
    memory_.drop(weight);
    put(weight, idle_, idle_.begin());
    idle_.pop_front();
    entry.line = nullptr;
    present_bytes_ -= sizes_[weight];
  }
}

// What was expected of the layers that have been passed no longer is, nor anything once a visit has
// used only a few experts. A backward pass visits the layers in reverse.
void ExpertCache::visit(std::size_t layer) {
  const bool was_backward = is_backward_;
  is_backward_ = layer == layer_ ? is_backward_ : layer != 0 && layer < layer_;
  was_dense_ = std::exchange(is_dense_, false) && is_backward_ == was_backward && layer != 0;
  layer_ = layer;
  used_in_visit_ = 0;
  ++visit_;
  for (auto next = awaited_.begin(); next != awaited_.end();) {
    const std::size_t weight = *next++;
    if (const std::size_t of = entries_[weight].layer;
        !was_dense_ || (of != layer && !is_later(of))) {
      put(weight, idle_, idle_.begin());
    }
  }
  if (!was_dense_) {
    wanted_.clear();
  }
}

void ExpertCache::count_use(std::size_t weight) {
  if (std::exchange(entries_[weight].visit, visit_) != visit_) {
    is_dense_ = static_cast<double>(++used_in_visit_) >=
                dense_share * static_cast<double>(layers_[layer_].size());
  }
}

void ExpertCache::expect_later_layers() {
  std::erase_if(wanted_, [&](std::size_t weight) { return entries_[weight].layer != layer_; });
  for (std::size_t step = 1; step < (is_backward_ ? layer_ + 1 : layers_.size() - layer_); ++step) {
    for (const std::size_t weight : layers_[is_backward_ ? layer_ - step : layer_ + step]) {
      if (entries_[weight].line != &awaited_) {
        wanted_.push_back(weight);
      }
    }
  }
}

/// Says whether `bytes` more now fit. Of the awaited weights, those that are needed last go first.
bool ExpertCache::make_room(std::size_t bytes, bool may_drop_awaited) {
  const auto lacks = [&] { return present_bytes_ + bytes > room_; };
  const auto drop_if_free = [&](std::size_t weight) {
    if (!is_held(weight) && !memory_.is_in_use(weight)) {
      forget(weight);
    }
  };
  for (auto next = idle_.begin(); lacks() && next != idle_.end();) {
    drop_if_free(*next++);
  }
  for (auto end = awaited_.end(); may_drop_awaited && lacks() && end != awaited_.begin();) {
    const std::size_t weight = *std::prev(end);
    drop_if_free(weight);
    end = entries_[weight].line != nullptr ? std::prev(end) : end;
  }
  return !lacks();
}

void ExpertCache::put(std::size_t weight, Line& line, Line::iterator before) {
  Entry& entry = entries_[weight];
  const std::size_t new_bytes = entry.is_new ? sizes_[weight] : 0;
  ahead_bytes_ -= entry.line == &awaited_ ? new_bytes : 0;
  ahead_bytes_ += &line == &awaited_ ? new_bytes : 0;
  line.splice(before, *std::exchange(entry.line, &line), entry.place);
}

void ExpertCache::fetch(std::size_t weight) {
  Line place{weight};
  memory_.fetch(weight);
  Entry& entry = entries_[weight];
  entry.line = &idle_;
  entry.place = place.begin();
  entry.is_new = true;
  idle_.splice(idle_.end(), place);
  present_bytes_ += sizes_[weight];
}

}  // namespace tonnage::residency
