// Two simulated GPUs, which take the place of CUDA in the tests that link them.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

namespace tonnage::simulated {

/// What the library holds once all queued work has run, and the default pools are trimmed.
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

/// CUDA fails the calls that are `last_to_fail` only once the GPU is lost: those that release, and
/// those that ask about the GPU, memory or a capture.
enum class Call { ordinary, last_to_fail };

/// From now on a backend call fails if `fails` says so. It runs under the device's lock. A wait
/// or a release fails only after it is done. Null ends the failures.
void fail_calls(bool (*fails)(Call));

/// Whether this thread is within the device, whose own needs are not the library's.
bool is_running();

/// The ranges that a profiler would show for `work` in this thread, such as "(copy 8)".
std::string profile(const std::function<void()>& work);

/// The bytes that have crossed between the host and a GPU so far.
std::size_t link_bytes();

/// The bytes of files that have been pinned in place so far.
std::size_t file_bytes_pinned();
/// Some drivers and file systems refuse that.
void allow_pinning_files(bool allows);

/// Whether `peer`'s kernels have been given access to `device`'s mapped pages.
bool is_open_to_peer(int device, int peer);

/// The calls so far that took memory from the driver, or pinned some.
std::size_t allocations();

/// The calls so far that queued a copy or a conversion.
std::size_t launches();

}  // namespace tonnage::simulated
