#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "cpu/descriptor.hpp"

namespace tonnage::cpu {

/// All its calls throw SystemError.
class Folder {
 public:
  /// An empty path is the current folder.
  explicit Folder(const std::filesystem::path& path);
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder();

  int descriptor() const { return descriptor_.get(); }
  /// An entry's path, fit for a message.
  std::string name_of(const std::string& entry) const;

  /// A broken link counts too.
  bool has(const std::string& entry) const;
  /// An entry that is gone already is no error.
  void remove(const std::string& entry) const;
  /// Returns when the changes to its names are on the disk.
  void sync() const;
  /// Holds `flock` until destroyed, where the file system has locks. Waits some seconds for
  /// another holder, and calls `waiting` often meanwhile.
  void lock(const std::function<void()>& waiting) const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
};

}  // namespace tonnage::cpu
