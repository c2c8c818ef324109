#pragma once

#include <fcntl.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>

#include "cpu/descriptor.hpp"

namespace tonnage::cpu {

/// The path, fit for a message. Throws ValueError if it holds a NUL.
std::string checked_name(const std::filesystem::path& path);

/// A regular file, open at any offset to any thread.
class File {
 public:
  /// `flags` are those of `open`. Throws SystemError, or ValueError for a pipe or a device.
  explicit File(const std::filesystem::path& path, int flags = O_RDONLY);
  File(Descriptor descriptor, std::string name);

  /// The path, fit for a message.
  const std::string& name() const { return name_; }
  /// When it was opened.
  std::uint64_t size() const { return size_; }
  int descriptor() const { return descriptor_.get(); }
  /// Whether it has lost its last name.
  bool is_removed() const;

  /// Reads all of a range within `size()`. Throws FormatError if the file has shrunk.
  void read(void* dst, std::size_t bytes, std::uint64_t offset) const;

  std::string read_text(std::uint64_t offset, std::size_t bytes) const;

 private:
  void inspect();

  std::string name_;
  Descriptor descriptor_;
  std::uint64_t size_ = 0;
};

}  // namespace tonnage::cpu
