// Decides which experts are on the device, where a router chooses a few for each token.
//
// Nobody can predict a router, so an expert comes when it is chosen, and those that were used
// longest ago make room. A long prompt chooses nearly all experts. Once it has done so in a layer,
// the cache fetches the next layers' ahead, and then lets the experts that were just used go first,
// as they are needed last. Like the schedule, it touches no memory.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <span>
#include <vector>

#include "residency/schedule.hpp"

namespace tonnage::residency {

class ExpertCache {
 public:
  /// Each layer's weights, by a number that rises in the order of a pass.
  using Layers = std::map<std::size_t, std::vector<std::size_t>>;

  /// `sizes` and `memory` must outlive the cache.
  ExpertCache(std::span<const std::size_t> sizes, const Layers& layers, Schedule::Memory& memory);

  bool has(std::size_t weight) const { return entries_[weight].layer != no_layer; }
  /// Sets the bytes that it may take, and drops what it must and can.
  void set_room(std::size_t bytes);
  /// Hears the weights that a router has just chosen, all of one layer, in the order of their use.
  void expect(std::span<const std::size_t> chosen);

  // These are as in Schedule.
  void enter(std::size_t weight);
  void leave(std::size_t weight) { --entries_[weight].holds; }
  void prefetch();
  void forget(std::size_t weight);
  bool is_held(std::size_t weight) const { return entries_[weight].holds != 0; }
  std::size_t present_bytes() const { return present_bytes_; }

  /// The uses that found their weight left by an earlier use, and those that needed a fetch.
  std::size_t hits() const { return hits_; }
  std::size_t misses() const { return misses_; }

 private:
  static constexpr std::size_t no_layer = SIZE_MAX;
  using Line = std::list<std::size_t>;

  struct Entry {
    std::size_t layer = no_layer;
    /// Null while it is absent.
    Line* line = nullptr;
    Line::iterator place{};
    /// Set from its fetch until its first use.
    bool is_new = false;
    std::size_t holds = 0;
    /// The last visit to its layer that has used it.
    std::size_t visit = 0;
  };

  void visit(std::size_t layer);
  void count_use(std::size_t weight);
  void expect_later_layers();
  bool is_later(std::size_t layer) const { return is_backward_ ? layer < layer_ : layer > layer_; }
  bool make_room(std::size_t bytes, bool may_drop_awaited);
  void put(std::size_t weight, Line& line, Line::iterator before);
  void fetch(std::size_t weight);

  std::span<const std::size_t> sizes_;
  std::vector<std::vector<std::size_t>> layers_;
  Schedule::Memory& memory_;
  std::vector<Entry> entries_;
  /// How far it fetches ahead of a long prompt.
  std::size_t horizon_bytes_ = 0;
  std::size_t room_ = 0;

  /// The present weights that no use is expected of. The first is the next to leave.
  Line idle_;
  /// The present weights that are expected, in that order, and the expected ones after those.
  Line awaited_;
  std::deque<std::size_t> wanted_;

  // A visit is one pass through one layer. They count from 1.
  std::size_t visit_ = 0;
  std::size_t layer_ = no_layer;
  std::size_t used_in_visit_ = 0;
  /// Whether this visit has used nearly all of its layer, and whether the one before did.
  bool is_dense_ = false;
  bool was_dense_ = false;
  bool is_backward_ = false;

  std::size_t present_bytes_ = 0;
  /// The bytes of the awaited weights that are new.
  std::size_t ahead_bytes_ = 0;
  std::size_t hits_ = 0;
  std::size_t misses_ = 0;
};

}  // namespace tonnage::residency
