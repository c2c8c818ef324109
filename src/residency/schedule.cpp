#include "residency/schedule.hpp"

#include <algorithm>

#include "residency/residents.hpp"

namespace tonnage::residency {

Schedule::Schedule(std::vector<std::size_t> sizes, std::size_t budget, Memory& memory,
                   std::vector<std::size_t> first_guess)
    : sizes_(std::move(sizes)),
      budget_(budget),
      pass_length_(std::max<std::size_t>(first_guess.size(), 1)),
      memory_(memory),
      entries_(sizes_.size()),
      order_(std::move(first_guess)),
      forecast_(order_) {
  predict();
  plan();
}

bool Schedule::is_held(std::size_t weight) const {
  return std::ranges::find(held_, weight) != held_.end();
}

void Schedule::enter(std::size_t weight) {
  held_.reserve(held_.size() + 1);
  if (!is_held(weight) && entries_[weight].beside != held_) {
    entries_[weight].beside = held_;
    has_changed_ = true;
  }
  if (weight != order_.last()) {
    follow(weight);
  }
  held_.push_back(weight);
  try {
    make_room(weight);
    if (!entries_[weight].is_present) {
      fetch(weight);
    }
  } catch (...) {
    held_.pop_back();
    throw;
  }
}

// The weights that are needed last go first. Only those in use can make this exceed the budget.
void Schedule::make_room(std::size_t weight) {
  Room room = find_idle_room(weight);
  const std::size_t idle = room.leaving.size();
  for (auto other = passing_.rbegin(); room.lacking != 0 && other != passing_.rend(); ++other) {
    if (entries_[*other].awaited != 0) {
      offer(room, *other);
    }
  }
  for (std::size_t other = 0; room.lacking != 0 && other < entries_.size(); ++other) {
    if (stays_[other] && entries_[other].is_present) {
      offer(room, other);
    }
  }
  if (room.leaving.size() != idle) {
    predict();
  }
  for (const std::size_t other : room.leaving) {
    drop(other);
  }
}

void Schedule::leave(std::size_t weight) {
  held_.erase(std::ranges::find(held_, weight));
  if (entries_[weight].is_present && !stays_[weight]) {
    // In a cycle, what was used last is needed last.
    passing_.splice(passing_.begin(), passing_, entries_[weight].place);
  }
}

void Schedule::prefetch() {
  while (ahead_.size() < pass_length_ && next_ != Order::start) {
    if (!entries_[next_].is_present) {
      const Room room = find_idle_room(next_);
      if (room.lacking != 0) {
        return;
      }
      for (const std::size_t other : room.leaving) {
        drop(other);
      }
      fetch(next_);
    }
    ahead_.push_back(next_);
    ++entries_[next_].awaited;
    next_ = forecast_.next();
  }
}

void Schedule::forget(std::size_t weight) {
  if (entries_[weight].is_present) {
    drop(weight);
    predict();
  }
}

void Schedule::follow(std::size_t weight) {
  order_.record(weight);
  if (!ahead_.empty() && ahead_.front() == weight) {
    ahead_.pop_front();
    --entries_[weight].awaited;
  } else if (ahead_.empty() && next_ == weight) {
    next_ = forecast_.next();
  } else {
    has_changed_ = true;
    predict();
  }
  if (++uses_since_plan_ >= pass_length_ && has_changed_) {
    plan();
  }
}

void Schedule::predict() {
  for (; !ahead_.empty(); ahead_.pop_back()) {
    entries_[ahead_.back()].awaited = 0;
  }
  forecast_ = Order::Forecast(order_);
  next_ = forecast_.next();
}

// It moves nothing: a new resident just stays after its next use.
void Schedule::plan() {
  std::vector<Use> pass;
  for (const std::size_t weight : order_.cycle()) {
    pass.push_back({weight, entries_[weight].beside});
  }
  std::vector<bool> stays = choose_residents(sizes_, pass, budget_);
  std::list<std::size_t> passing;
  for (std::size_t weight = 0; weight < entries_.size(); ++weight) {
    if (entries_[weight].is_present && !stays[weight]) {
      passing.push_back(weight);
    }
  }
  stays_.swap(stays);
  passing_.swap(passing);
  for (auto place = passing_.begin(); place != passing_.end(); ++place) {
    entries_[*place].place = place;
  }
  uses_since_plan_ = 0;
  has_changed_ = false;
}

/// Looks among the weights that no predicted use waits for.
Schedule::Room Schedule::find_idle_room(std::size_t weight) const {
  const std::size_t needed = aside_ + present_bytes_ + (is_present(weight) ? 0 : sizes_[weight]);
  Room room{{}, std::max(needed, budget_) - budget_};
  for (auto other = passing_.begin(); room.lacking != 0 && other != passing_.end(); ++other) {
    if (entries_[*other].awaited == 0) {
      offer(room, *other);
    }
  }
  return room;
}

void Schedule::offer(Room& room, std::size_t weight) const {
  if (!is_held(weight) && !memory_.is_in_use(weight)) {
    room.leaving.push_back(weight);
    room.lacking -= std::min(room.lacking, sizes_[weight]);
  }
}

void Schedule::fetch(std::size_t weight) {
  std::list<std::size_t> place{weight};
  memory_.fetch(weight);
  entries_[weight].is_present = true;
  if (!stays_[weight]) {
    entries_[weight].place = place.begin();
    passing_.splice(passing_.end(), place);
  }
  present_bytes_ += sizes_[weight];
}

void Schedule::drop(std::size_t weight) {
  memory_.drop(weight);
  entries_[weight].is_present = false;
  if (!stays_[weight]) {
    passing_.erase(entries_[weight].place);
  }
  present_bytes_ -= sizes_[weight];
}

}  // namespace tonnage::residency
