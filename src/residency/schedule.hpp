// Decides when each weight comes to the device, and when it leaves.
//
// Weights are fetched in the predicted order, as far ahead as the budget allows. A weight leaves
// only when its room is needed, and never while it is in use. Nothing here touches memory or a
// device: a `Schedule::Memory` carries the decisions out.
#pragma once

#include <deque>
#include <list>
#include <tonnage/interop/cleanup.hpp>
#include <vector>

#include "residency/order.hpp"

namespace tonnage::residency {

class Schedule : detail::Immovable {
 public:
  class Memory : detail::Immovable {
   public:
    virtual ~Memory() = default;

    /// If one of these two throws, it has changed nothing.
    virtual void fetch(std::size_t weight) = 0;
    virtual void drop(std::size_t weight) = 0;
    /// Whether something still refers to it, such as a view that has outlived its use.
    virtual bool is_in_use(std::size_t weight) const = 0;
  };

  /// `memory` must outlive the schedule. `first_guess` is as in Order; any other weight is fetched
  /// ahead only once it has been used.
  Schedule(std::vector<std::size_t> sizes, std::size_t budget, Memory& memory,
           std::vector<std::size_t> first_guess);

  /// Leaves that much of the budget to others for now. The next `enter` makes the room.
  void set_aside(std::size_t bytes) { aside_ = bytes; }
  /// Holds a weight, and fetches it if it is absent. If this throws, the weight isn't held.
  void enter(std::size_t weight);
  void leave(std::size_t weight);
  void prefetch();
  /// Drops a weight whose copy can't be trusted.
  void forget(std::size_t weight);

  bool is_held(std::size_t weight) const;
  bool is_present(std::size_t weight) const { return entries_[weight].is_present; }
  bool stays(std::size_t weight) const { return stays_[weight]; }
  std::size_t present_bytes() const { return present_bytes_; }

 private:
  struct Entry {
    bool is_present = false;
    /// How many of the uses in `ahead_` are this weight's.
    std::size_t awaited = 0;
    /// The weights that were held at its last use.
    std::vector<std::size_t> beside{};
    /// Set while it is present and isn't a resident.
    std::list<std::size_t>::iterator place{};
  };
  /// Weights that could leave, and the bytes that are still lacking after them.
  struct Room {
    std::vector<std::size_t> leaving;
    std::size_t lacking;
  };

  void follow(std::size_t weight);
  void predict();
  void plan();
  Room find_idle_room(std::size_t weight) const;
  void offer(Room& room, std::size_t weight) const;
  void make_room(std::size_t weight);
  void fetch(std::size_t weight);
  void drop(std::size_t weight);

  std::vector<std::size_t> sizes_;
  std::size_t budget_;
  std::size_t aside_ = 0;
  /// The uses that a pass is taken to have.
  std::size_t pass_length_;
  Memory& memory_;
  std::vector<Entry> entries_;
  std::vector<bool> stays_;
  /// The present weights that aren't residents. The first is the next to leave.
  std::list<std::size_t> passing_;
  std::vector<std::size_t> held_;

  Order order_;
  Order::Forecast forecast_;
  /// The predicted uses whose weights have been fetched, and the use after them.
  std::deque<std::size_t> ahead_;
  std::size_t next_ = 0;
  std::size_t uses_since_plan_ = 0;
  bool has_changed_ = false;

  std::size_t present_bytes_ = 0;
};

}  // namespace tonnage::residency
