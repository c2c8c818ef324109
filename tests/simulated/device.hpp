// Two simulated GPUs, which take the place of CUDA in the tests that link them.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

namespace tonnage::simulated {

/// What the library holds once all queued work has run.
struct Held {
  std::size_t device_bytes;
  std::size_t pinned_bytes;
  std::size_t streams;
  std::size_t events;
  std::size_t reservations;

  friend bool operator==(const Held&, const Held&) = default;
};

Held held();

/// Of each GPU. Returns the old value.
std::size_t set_capacity(std::size_t bytes);

/// For the calling thread.
void set_current_device(int device);

/// While it lives, one backend call fails: the one after `successes` others. Calls that only
/// release or wait are not counted, because CUDA fails them only once the GPU is lost.
class Failure {
 public:
  explicit Failure(std::size_t successes);
  Failure(const Failure&) = delete;
  Failure& operator=(const Failure&) = delete;
  ~Failure();

  bool happened() const;
};

/// The ranges that a profiler would show for `work` in this thread, such as "(copy 8)".
std::string profile(const std::function<void()>& work);

/// The bytes that have crossed between the host and a GPU so far.
std::size_t link_bytes();

/// The calls so far that queued a copy or a conversion.
std::size_t launches();

}  // namespace tonnage::simulated
