// What a Residency holds. It ties the homes, the planner and the copies together, under one lock.
#pragma once

#include <unistd.h>

#include <list>
#include <mutex>

#include "residency/copies.hpp"
#include "residency/planner.hpp"

namespace tonnage::residency {

/// In its calls, `order` is what `order_for` gives.
class State : detail::Immovable {
 public:
  State(std::vector<Weight> weights, const ResidencyOptions& options);
  ~State();

  /// Throws IndexError if there is no such weight.
  const Home& home(std::size_t weight) const;
  /// The stream for a call's work. It is empty only if the device is the host.
  Stream order_for(const Stream& stream) const;

  /// Holds a weight, and gives its stored form, ready for the stream. Meanwhile, its decoded
  /// numbers count against the budget.
  Storage hold(std::size_t weight, const Stream& order);
  void let_go(std::size_t weight, const Stream& order);

  /// Memory for the decoded numbers of a weight that is held. It counts against the budget until
  /// `release_decoded`, and after that while it is viewed.
  Storage allocate_decoded(std::size_t weight, const Stream& order);
  void release_decoded(std::size_t weight, const Stream& order);

  /// Whether a read of some of a weight's rows should take them from its home.
  bool reads_rows_at_home(std::size_t weight, std::size_t count, const Stream& order);
  void expect(std::span<const std::size_t> chosen, const Stream& order);

  // These are as in ResidencyAccess.
  void watch(std::size_t weight, const Stream& order);
  bool was_written(std::size_t weight);
  void discard(std::size_t weight);
  Packed packed(std::size_t weight, bool pins);

  ResidencyUsage usage();

  const Device device;

 private:
  struct Decoded {
    std::size_t weight;
    Storage memory;
    Stream stream;
    bool is_held = true;
    bool is_watched = false;
  };

  std::unique_lock<std::mutex> enter(const Stream& order);
  Storage fetch(std::size_t weight, const Stream& order, std::unique_lock<std::mutex>& lock);
  void fetch_ahead(const Stream& order);
  void drop_decoded(std::optional<std::size_t> even_if_viewed = {});
  void count_decoded(std::size_t bytes);
  void note_peak();

  const pid_t process_ = getpid();
  std::vector<Home> homes_;
  std::size_t all_bytes_ = 0;
  std::shared_ptr<Pool> pool_;
  /// Decoded numbers are large and short-lived, and would leave holes among the stored forms.
  std::shared_ptr<Pool> decoded_pool_;

  std::mutex mutex_;
  Watches watches_;
  /// Both are null if every weight's home is the device.
  std::unique_ptr<Copies> copies_;
  std::unique_ptr<Planner> planner_;
  /// The streams that have read those homes, and that their memory must outlast.
  std::vector<Stream> readers_;
  std::vector<std::size_t> held_;
  std::list<Decoded> decoded_;
  std::size_t decoded_bytes_ = 0;
  std::size_t peak_bytes_ = 0;
  /// The bytes of the rows that were read from homes.
  std::size_t rows_bytes_ = 0;
};

}  // namespace tonnage::residency
