#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>

namespace tonnage {

/// Where a save sends a safetensors file that has no path, such as a pipe or an upload.
struct Sink {
  /// What errors call the file.
  std::string name;
  /// Takes all of the file's next bytes, which last only for the call. It runs on the thread that
  /// called the save. An exception ends the save, and reaches that caller as it is.
  std::function<void(std::span<const std::byte> bytes)> write;
};

}  // namespace tonnage
