#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <tonnage/export.hpp>

namespace tonnage {

/// One checkpoint file that has no path: bytes in memory, or anything that reads at an offset.
///
/// A checkpoint keeps copies of the functions until its last handle and job have ended, and calls
/// them from any thread. What they throw reaches the caller of the load.
struct Source {
  /// Bytes that must stay, unchanged, for as long as the functions do.
  TONNAGE_API static Source of_bytes(std::span<const std::byte> bytes);

  /// Messages call it this. The array of a .npy file gets this name's stem, or "array" if the name
  /// starts with '<'.
  std::string name = "<source>";
  std::uint64_t size = 0;
  /// Fills all of `dst` with the bytes from `offset` on, which lie within `size`, or throws.
  std::function<void(std::uint64_t offset, std::span<std::byte> dst)> read{};
  /// Optional: text that changes when the bytes do. It is asked before and after each job's reads,
  /// and a change is a FormatError.
  std::function<std::string()> version{};
  /// Whether several threads may call the functions at once. Otherwise one thread reads.
  bool is_thread_safe = false;
  /// In place of `size` and the functions: an open regular file, which is then read whole and as
  /// fast as by its path. The checkpoint duplicates the descriptor.
  int descriptor = -1;
};

}  // namespace tonnage
