#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "os/descriptor.hpp"

namespace tonnage::os {

/// The path, fit for a message, and with no secret of a URL's. Throws ValueError if it holds a NUL.
std::string checked_name(const std::filesystem::path& path);

/// Throws the SystemError of a failed call on `path`, with `doing` after the name if there is any.
[[noreturn]] void fail_at(const std::filesystem::path& path, int error,
                          std::string_view doing = {});

/// The same for every name and link of one file: its device and its inode.
using FileId = std::pair<dev_t, ino_t>;

/// A regular file, open at any offset to any thread.
class File {
 public:
  /// `flags` are those of `open`. Throws SystemError, or ValueError for a pipe or a device.
  explicit File(const std::filesystem::path& path, int flags = O_RDONLY);
  File(Descriptor descriptor, std::string name, std::filesystem::path path = {});

  const std::filesystem::path& path() const { return path_; }
  /// The path, fit for a message.
  const std::string& name() const { return name_; }
  /// When it was opened.
  std::uint64_t size() const { return size_; }
  FileId id() const { return {opened_.st_dev, opened_.st_ino}; }
  const timespec& modified() const { return opened_.st_mtim; }
  uid_t owner() const { return opened_.st_uid; }
  int descriptor() const { return descriptor_.get(); }
  /// Throws FormatError if the file has been written since it was opened. Call it after reading,
  /// since the bytes may then be of two versions.
  void check_unchanged() const;
  /// Throws FormatError if the file has lost its last name since it was opened.
  void check_not_removed() const;

  /// Reads all of a range within `size()`. Throws FormatError if the file has shrunk.
  void read(void* dst, std::size_t bytes, std::uint64_t offset) const;

 private:
  void inspect();
  struct stat status() const;

  std::filesystem::path path_;
  std::string name_;
  Descriptor descriptor_;
  struct stat opened_ {};
  std::uint64_t size_ = 0;
  /// A writer may set the file's time back, as `cp -p` does.
  mutable bool was_seen_changed_ = false;
};

}  // namespace tonnage::os
