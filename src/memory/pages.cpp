#include "memory/pages.hpp"

#include <algorithm>
#include <tonnage/interop/sizes.hpp>

namespace tonnage::memory {

std::size_t Pages::excess(std::size_t bytes) const {
  return std::max(ledger_.reserved_bytes + bytes, ledger_.limit) - ledger_.limit;
}

bool Pages::is_a_unit(Range range) const {
  const auto unit = units_.find(range.end());
  return unit != units_.end() && unit->second.usable.begin == range.begin;
}

void Pages::add_unit(Unit unit) {
  units_.emplace(unit.usable.end(), unit);
  ledger_.reserved_bytes += unit.reserved;
  ledger_.usable_bytes += unit.usable.size;
  ledger_.peak_reserved_bytes =
      std::max<std::size_t>(ledger_.peak_reserved_bytes, ledger_.reserved_bytes);
  ++ledger_.maps;
}

void Pages::collect(Range range, std::size_t& goal, Units& units) const {
  for (auto at = std::make_reverse_iterator(units_.upper_bound(range.end()));
       goal != 0 && at != units_.rend() && at->second.usable.begin >= range.begin; ++at) {
    units.push_back(at->second);
    goal -= std::min(goal, at->second.reserved);
  }
}

void Pages::remove(const Units& units, FreeRanges& idle, Lock& lock) {
  for (const Unit& unit : units) {
    idle.remove(unit.usable);
    dequeue(units_.extract(unit.usable.end()).mapped());
    ledger_.reserved_bytes -= unit.reserved;
    ledger_.usable_bytes -= unit.usable.size;
    ++ledger_.unmaps;
  }
  give_back(units, lock);
}

bool Pages::release(FreeRanges& idle, std::size_t goal, Lock& lock) {
  Units units;
  // Small ranges go first, as they are of least use. But they may be many that hold no whole unit,
  // so after a few of those it goes on from the largest.
  std::size_t patience = 64;
  Range last;
  idle.for_each(detail::page_bytes / 2, [&](Range range) {
    const std::size_t before = goal;
    collect(last = range, goal, units);
    patience -= goal == before ? 1 : 0;
    return goal != 0 && patience != 0;
  });
  if (patience == 0) {
    idle.for_each_largest_first([&](Range range) {
      if (range.begin != last.begin) {
        collect(range, goal, units);
      }
      return goal != 0 && range.begin != last.begin;
    });
  }
  remove(units, idle, lock);
  return !units.empty();
}

void Pages::release_within(Range range, FreeRanges& idle, Lock& lock) {
  Units units;
  std::size_t goal = SIZE_MAX;
  collect(range, goal, units);
  remove(units, idle, lock);
}

void Pages::queue_unused(Range freed, Range around) {
  if (around.size < detail::page_bytes || known_queued_.contains(freed)) {
    return;
  }
  known_queued_ = freed;
  // Last first, so that the front of the range, where blocks are placed, is kept longest.
  for (auto at = std::make_reverse_iterator(std::next(units_.lower_bound(freed.end())));
       at != units_.rend() && at->first > freed.begin; ++at) {
    Unit& unit = at->second;
    if (unit.turn != 0) {
      continue;
    }
    if (!around.contains(unit.usable)) {
      known_queued_ = {};
    } else {
      queue_.emplace_hint(queue_.end(), ++turns_, &unit);
      unit.turn = turns_;
      queued_bytes_ += unit.reserved;
    }
  }
}

void Pages::dequeue(Unit& unit) {
  if (unit.turn != 0) {
    queue_.erase(std::exchange(unit.turn, 0));
    queued_bytes_ -= unit.reserved;
    known_queued_ = {};
  }
}

void Pages::release_oldest(FreeRanges& idle, Lock& lock) {
  Unit& unit = *queue_.begin()->second;
  if (idle.containing(unit.usable.begin).contains(unit.usable)) {
    remove({unit}, idle, lock);
  } else {
    dequeue(unit);
  }
}

}  // namespace tonnage::memory
