#include "checkpoint/read_ahead.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <tonnage/interop/process.hpp>
#include <tonnage/interop/sizes.hpp>

namespace tonnage::checkpoint {
namespace {

constexpr std::size_t max_bytes_ahead = 256 * detail::mib;
/// With several parts in flight, the link works while one of them starts or ends.
constexpr std::size_t parts_ahead = 4;
// The room that a byte gains if it is taken, and costs if it is dropped. So reading ahead goes on
// while the caller skips less than a third.
constexpr std::size_t room_gained = 2;
constexpr std::size_t room_lost = 4;
/// So many steps that skip in one order, and not in the other, decide for the other.
constexpr int deciding_steps = 8;

}  // namespace

ReadAhead::Order::Order(std::vector<std::size_t> in_order)
    : requests(std::move(in_order)), places(requests.size()) {
  for (std::size_t place = 0; place < requests.size(); ++place) {
    places[requests[place]] = place;
  }
}

ReadAhead::Step ReadAhead::Order::step(std::optional<std::size_t> last, std::size_t request) const {
  const std::size_t next = last ? places[*last] + 1 : 0;
  return places[request] == next ? Step::next : places[request] > next ? Step::skip : Step::back;
}

// One or two cores have no time for a job beside the caller, and do better by pinning.
ReadAhead::ReadAhead(Driver& driver, Orders orders)
    : driver_(driver),
      process_(getpid()),
      use_(driver.options().device.is_cuda() && detail::thread_count() <= 2
               ? Driver::Use::blocking
               : Driver::Use::background) {
  std::vector<std::size_t> numbers = driver.all_numbers();
  orders_.emplace_back(numbers);
  const auto name_of = [&](std::size_t number) -> const std::string& {
    return driver.contents().tensors[driver.requests()[number].tensor].name;
  };
  if (orders == Orders::of_requests_or_names && !std::ranges::is_sorted(numbers, {}, name_of)) {
    std::ranges::sort(numbers, {}, name_of);
    orders_.emplace_back(std::move(numbers));
  }
  order_ = orders_.data();
  likely_ = orders_.size() == 1 ? order_ : nullptr;
}

ReadAhead::~ReadAhead() {
  for (const Launched& launched : parts_) {
    launched.part->cancel();
  }
}

void ReadAhead::take(std::size_t request) {
  if (process_ != getpid()) {
    throw StateError(
        driver_.contents().name +
        ": the process that this one was forked from is reading these tensors; ask for them again");
  }
  const RequestNumbers alone(&request, 1);
  const std::optional<std::size_t> last = std::exchange(last_taken_, request);
  weigh_orders(last, request);
  if (const std::size_t place = order_->places[request]; place >= taken_ && place < launched_) {
    drop_until(place);
  } else if (!move_window(last, request)) {
    driver_.land(*driver_.launch(alone, Driver::Use::blocking));
    driver_.check_losses_of(alone);
    return;
  }
  launch_parts();
  if (parts_.empty()) {
    launch_part(0, Driver::Use::blocking);
  }
  driver_.land(*parts_.front().part);
  const std::size_t weight = driver_.weight_of(request);
  held_ -= weight;
  room_ = std::min(max_bytes_ahead, room_ + room_gained * std::min(weight, max_bytes_ahead));
  if (++taken_ == parts_.front().end) {
    parts_.pop_front();
  }
  // Only now is there room beside a large tensor.
  if (use_ == Driver::Use::background && room_ == max_bytes_ahead) {
    launch_parts();
  }
  driver_.check_losses_of(alone);
}

/// A step that goes back in only one of the orders decides for the other at once.
void ReadAhead::weigh_orders(std::optional<std::size_t> last, std::size_t request) {
  const Step first = orders_.front().step(last, request);
  const Step second = orders_.back().step(last, request);
  if (first == second) {
    return;
  }
  const int weight = std::min(first, second) == Step::back ? 2 * deciding_steps : 1;
  evidence_ =
      std::clamp(evidence_ + (second > first ? weight : -weight), -deciding_steps, deciding_steps);
  if (std::abs(evidence_) == deciding_steps) {
    likely_ = evidence_ > 0 ? &orders_.back() : &orders_.front();
  }
}

/// Starts the window anew at `request`, if that comes next after `last`.
bool ReadAhead::move_window(std::optional<std::size_t> last, std::size_t request) {
  const Order* const order = likely_ != nullptr ? likely_ : &orders_.front();
  if (order->step(last, request) != Step::next) {
    return false;
  }
  drop_until(launched_);
  order_ = order;
  taken_ = launched_ = order_->places[request];
  end_ = order_->requests.size();
  if (likely_ == nullptr) {
    const Order& other = orders_.back();
    const auto own = std::span(order_->requests).subspan(taken_);
    const auto theirs = std::span(other.requests).subspan(other.places[request]);
    end_ = taken_ + static_cast<std::size_t>(std::ranges::mismatch(own, theirs).in1 - own.begin());
  }
  return true;
}

/// Gives up the requests of the window that come before `place`.
void ReadAhead::drop_until(std::size_t place) {
  if (place == taken_) {
    return;
  }
  for (const Launched& launched : parts_) {
    if (launched.end <= place) {
      launched.part->cancel();
    }
  }
  while (!parts_.empty() && parts_.front().end <= place) {
    parts_.pop_front();
  }
  if (!parts_.empty()) {
    driver_.land(*parts_.front().part);  // It may be writing some of those that are dropped.
  }
  std::vector<LoadRequest> dropped;
  for (; taken_ < place; ++taken_) {
    const std::size_t request = order_->requests[taken_];
    const std::size_t weight = driver_.weight_of(request);
    held_ -= weight;
    room_ -= std::min(room_, room_lost * std::min(weight, max_bytes_ahead));
    dropped.push_back(driver_.requests()[request]);
  }
  if (driver_.options().on_dropped) {
    driver_.options().on_dropped(dropped);
  }
}

/// False if the next requests don't fit beside those that are held.
bool ReadAhead::launch_part(std::size_t bytes, Driver::Use use) {
  const RequestNumbers numbers =
      driver_.leading(std::span(order_->requests).subspan(launched_, end_ - launched_), bytes,
                      bytes != 0 ? max_bytes_ahead : 0);
  std::size_t weight = 0;
  for (const std::size_t number : numbers) {
    weight += driver_.weight_of(number);
  }
  if (!parts_.empty() && held_ + weight > room_) {
    return false;
  }
  // The little that is left takes less time to read than a job's thread does to start.
  if (parts_.empty() && launched_ + numbers.size() == order_->requests.size() &&
      weight <= transfer::lone_host_bytes) {
    use = Driver::Use::blocking;
  }
  parts_.push_back({driver_.launch(numbers, use), launched_ + numbers.size()});
  launched_ += numbers.size();
  held_ += weight;
  return true;
}

/// Fills the room. A lack of memory is no error here, since the caller may not need these requests.
void ReadAhead::launch_parts() {
  const std::size_t bytes = use_ == Driver::Use::blocking ? room_ : room_ / parts_ahead;
  try {
    while (room_ >= least_bytes_ahead && launched_ < end_ && held_ + bytes <= room_ &&
           launch_part(bytes, use_)) {
    }
  } catch (const OutOfMemoryError&) {
    room_ = 0;
  }
}

}  // namespace tonnage::checkpoint
