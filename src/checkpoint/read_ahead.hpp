// The driver's schedule for a caller who takes requests one at a time.
//
// While the caller follows an order, a window of the next requests is allocated and read in jobs.
// The room for that window grows with each request that is taken from it, and shrinks with each
// that was read in vain. So a caller who stops early, or skips much, wastes little. A single
// request out of order is read by itself, and leaves the window as it is.
//
// Where the caller may follow either of two orders, the window takes only what comes next in both,
// until its steps have shown which. So a caller who keeps to one, whatever it skips, has no request
// read twice.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <tonnage/interop/sizes.hpp>
#include <vector>

#include "checkpoint/driver.hpp"

namespace tonnage::checkpoint {

class ReadAhead : detail::Immovable {
 public:
  /// The orders that the caller may follow.
  enum class Orders { of_requests, of_requests_or_names };

  /// `driver` must outlive this.
  ReadAhead(Driver& driver, Orders orders);
  /// Cancels the window's jobs, and waits for them.
  ~ReadAhead();

  /// Returns once that request has landed. After an error, only the destructor may run.
  void take(std::size_t request);

 private:
  /// The room at first. With less, nothing is read ahead.
  static constexpr std::size_t least_bytes_ahead = 8 * detail::mib;

  enum class Step { back, skip, next };
  struct Order {
    explicit Order(std::vector<std::size_t> in_order);
    Step step(std::optional<std::size_t> last, std::size_t request) const;

    std::vector<std::size_t> requests;
    /// Each request's place in that list.
    std::vector<std::size_t> places;
  };
  struct Launched {
    std::unique_ptr<Part> part;
    /// The place after its last request.
    std::size_t end;
  };

  void weigh_orders(std::optional<std::size_t> last, std::size_t request);
  bool move_window(std::optional<std::size_t> last, std::size_t request);
  void drop_until(std::size_t place);
  bool launch_part(std::size_t bytes, Driver::Use use);
  void launch_parts();

  Driver& driver_;
  pid_t process_;
  Driver::Use use_;
  std::vector<Order> orders_;
  /// The window's order, and the one that the caller has been seen to follow, if any.
  const Order* order_ = nullptr;
  const Order* likely_ = nullptr;
  /// Positive if the caller's latest steps speak for the second order, and negative for the first.
  int evidence_ = 0;
  std::optional<std::size_t> last_taken_;
  // Places in `order_`. The window is from `taken_` up to `launched_`, and may grow up to `end_`.
  std::size_t taken_ = 0;
  std::size_t launched_ = 0;
  std::size_t end_ = 0;
  // The weight that the window has, and that it may have.
  std::size_t held_ = 0;
  std::size_t room_ = least_bytes_ahead;
  std::deque<Launched> parts_;
};

}  // namespace tonnage::checkpoint
