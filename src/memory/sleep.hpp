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
  /// Waits for the calls that keep it awake, and refuses later ones.
  void fall_asleep();
  void wake() { is_asleep_ = false; }

  /// While this lives, the calling thread may use the memory though it counts as asleep.
  class Moving {
   public:
    explicit Moving(Sleeper& sleeper) : sleeper_(sleeper) {
      sleeper.mover_ = std::this_thread::get_id();
    }
    Moving(const Moving&) = delete;
    Moving& operator=(const Moving&) = delete;
    ~Moving() { sleeper_.mover_ = std::thread::id(); }

   private:
    Sleeper& sleeper_;
  };

 private:
  friend class Awake;

  std::atomic<bool> is_asleep_ = false;
  std::atomic<std::thread::id> mover_;
  /// The thread of each call that keeps it awake. The registry's lock guards it.
  std::vector<std::thread::id> users_;
};

/// Keeps regions awake until it is destroyed. In a process without regions it costs a load.
class Awake {
 public:
  Awake() = default;
  Awake(const Awake&) = delete;
  Awake& operator=(const Awake&) = delete;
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
  std::vector<std::shared_ptr<Sleeper>> kept_;
};

}  // namespace tonnage::memory
