// Keeps the library's calls off memory that sleeps, and memory awake while a call uses it.
//
// It goes by addresses, so that it covers other libraries' arrays in a region too.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "memory/free_ranges.hpp"

namespace tonnage::memory {

/// Whether one region is asleep, and its addresses.
class Sleeper : public std::enable_shared_from_this<Sleeper> {
 public:
  void add_addresses(Range range);
  static void remove_addresses(Range range);

  bool is_asleep() const { return is_asleep_; }
  /// Throws StateError if it is.
  void refuse_if_asleep() const;
  /// Refuses new calls and jobs, and waits for those that keep it awake.
  void fall_asleep();
  void wake() { is_asleep_ = false; }

  /// While the result lives, the calling thread may use the memory though it counts as asleep.
  [[nodiscard]] auto moving() {
    mover_ = std::this_thread::get_id();
    return detail::OnExit([this] { mover_ = std::thread::id(); });
  }

 private:
  friend class Awake;

  std::atomic<bool> is_asleep_ = false;
  std::atomic<std::thread::id> mover_;
  // The registry's lock guards these.
  bool is_falling_asleep_ = false;
  /// The thread of each call that keeps it awake, and no thread's id for each job.
  std::vector<std::thread::id> users_;
};

/// Keeps regions awake until it is destroyed. In a process without regions it costs a load.
class Awake : detail::Immovable {
 public:
  /// A job's is made in the call that starts it. What the job then runs is a `part_of_a_job`.
  enum class User { call, job, part_of_a_job };

  explicit Awake(User user = User::call) : user_(user) {}
  ~Awake() {
    if (!kept_.empty()) {
      let_go();
    }
  }

  static bool is_needed() { return has_regions_.load(std::memory_order_relaxed); }

  /// Throws StateError if the address lies in a region that is asleep.
  void keep(std::uintptr_t address) {
    if (is_needed()) {
      look_up(address);
    }
  }

 private:
  friend class Sleeper;

  void look_up(std::uintptr_t address);
  void let_go() noexcept;

  static inline std::atomic<bool> has_regions_ = false;  // NOLINT(*-identifier-naming)
  User user_;
  std::thread::id thread_;
  std::vector<std::shared_ptr<Sleeper>> kept_;
};

}  // namespace tonnage::memory
