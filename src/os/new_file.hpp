// Files that get their names only when they are whole and on the disk.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "os/file.hpp"
#include "os/folder.hpp"

namespace tonnage::os {

/// Leaves nothing behind unless it is published. Where the file system can't make a file without a
/// name, a kill leaves a hidden one. All its calls throw SystemError.
class NewFile {
 public:
  /// Messages call it `entry`. It takes the permissions of the entry `like`, if that exists.
  NewFile(const Folder& folder, const std::string& entry, const std::string& like,
          std::uint64_t size);
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;
  ~NewFile();

  /// For a copy of the folder's entry `original`, before it is written: nobody can then read the
  /// file who can't read that one, and its owner can write it.
  void limit_access_to(const Folder& folder, const std::string& original) const;

  /// `fill` gets memory for the range, aligned as `offset` is, up to 16 bytes. Any thread may call.
  void write(std::uint64_t offset, std::size_t bytes,
             const std::function<void(std::byte*)>& fill) const;
  void write(std::uint64_t offset, std::string_view text) const;
  /// Fills the file with all of another.
  void copy(const File& from) const;
  /// Returns when the data is on the disk.
  void sync() const;
  /// Gives the file its name in one step, in place of any file or link that had it.
  void publish(const std::string& entry);
  /// Whether a name is one that a file has only during `publish`. Under the folder's lock, such a
  /// file is what a kill has left.
  static bool is_unfinished(std::string_view entry);

 private:
  explicit NewFile(const Folder& folder) : folder_(folder) {}
  int descriptor() const { return descriptor_.get(); }
  void create(mode_t mode);
  void set_size(std::uint64_t size);
  void check(bool succeeded, const char* what) const;

  const Folder& folder_;
  std::string entry_;
  std::string hidden_;  // Its entry before it is published, if it has one.
  Descriptor descriptor_;
  bool in_memory_ = false;
};

}  // namespace tonnage::os
