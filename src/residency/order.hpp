// Learns the order in which a model uses its weights, and predicts what comes next.
//
// The prediction is the weight that last followed the same two weights, or else the same one. It
// needs no notion of a pass, so it follows a model from an encoder into a decoder's loop. A wrong
// prediction costs time, never a wrong result.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

namespace tonnage::residency {

class Order {
 public:
  /// Stands for the weight before the first use, and for a forecast that knows of no weight.
  static constexpr std::size_t start = SIZE_MAX;

  /// The endless sequence of uses that is expected after those recorded when it was made. Where
  /// nothing is known, it guesses the weights that haven't been used yet.
  class Forecast {
   public:
    explicit Forecast(const Order& order);
    std::size_t next();

   private:
    std::size_t guess();

    const Order* order_;
    std::pair<std::size_t, std::size_t> last_two_;
    std::size_t next_guess_ = 0;
    std::map<std::size_t, std::size_t> guessed_;
  };

  /// `first_guess` holds the weights that a pass is expected to use, in ascending order.
  explicit Order(std::vector<std::size_t> first_guess) : first_guess_(std::move(first_guess)) {}

  void record(std::size_t weight);
  std::size_t last() const { return last_two_.second; }
  /// The uses that are expected to repeat, from the lowest weight on.
  std::vector<std::size_t> cycle() const;

 private:
  std::vector<std::size_t> first_guess_;
  std::pair<std::size_t, std::size_t> last_two_{start, start};
  std::map<std::pair<std::size_t, std::size_t>, std::size_t> after_two_;
  std::map<std::size_t, std::size_t> after_one_;
};

}  // namespace tonnage::residency
