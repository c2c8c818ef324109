#include "residency/order.hpp"

#include <algorithm>

namespace tonnage::residency {
namespace {

/// Within a layer, weights are often used in another order than that of their definition.
constexpr std::size_t guess_back = 32;

}  // namespace

Order::Forecast::Forecast(const Order& order) : order_(&order), last_two_(order.last_two_) {
  if (order.last() != start) {
    const auto place = std::ranges::lower_bound(order.first_guess_, order.last());
    const auto before = static_cast<std::size_t>(place - order.first_guess_.begin());
    next_guess_ = before - std::min(before, guess_back);
  }
}

std::size_t Order::Forecast::next() {
  const std::size_t last = last_two_.second;
  std::size_t weight = 0;
  if (const auto two = order_->after_two_.find(last_two_); two != order_->after_two_.end()) {
    weight = two->second;
  } else if (const auto one = order_->after_one_.find(last); one != order_->after_one_.end()) {
    weight = one->second;
  } else if (const auto guessed = guessed_.find(last); guessed != guessed_.end()) {
    weight = guessed->second;
  } else {
    weight = guessed_[last] = guess();
  }
  last_two_ = {last, weight};
  return weight;
}

std::size_t Order::Forecast::guess() {
  while (next_guess_ < order_->first_guess_.size()) {
    if (const std::size_t weight = order_->first_guess_[next_guess_++];
        !order_->after_one_.contains(weight) && weight != order_->last()) {
      return weight;
    }
  }
  const auto first = order_->after_one_.find(start);
  if (first != order_->after_one_.end()) {
    return first->second;
  }
  return order_->first_guess_.empty() ? start : order_->first_guess_[0];
}

void Order::record(std::size_t weight) {
  after_two_[last_two_] = after_one_[last()] = weight;
  last_two_ = {last(), weight};
}

std::vector<std::size_t> Order::cycle() const {
  std::map<std::pair<std::size_t, std::size_t>, std::size_t> places;
  std::vector<std::size_t> uses;
  for (Forecast forecast(*this);;) {
    const std::pair pair(uses.empty() ? last() : uses.back(), forecast.next());
    if (const auto [place, is_new] = places.emplace(pair, uses.size()); !is_new) {
      uses.erase(uses.begin(), uses.begin() + static_cast<std::ptrdiff_t>(place->second));
      std::erase(uses, start);
      std::rotate(uses.begin(), std::ranges::min_element(uses), uses.end());
      return uses;
    }
    uses.push_back(pair.second);
  }
}

}  // namespace tonnage::residency
