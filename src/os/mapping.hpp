#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/span.hpp>

#include "os/file.hpp"

namespace tonnage::os {

/// Elements in a file. Without a size, all from the offset on.
struct FileRange {
  DType dtype;
  std::uint64_t offset;
  std::optional<std::size_t> size;
};

/// The number of elements. Throws ValueError unless the file holds the range.
std::size_t size_within(const File& file, const FileRange& range);

/// A range of a file in memory: copy-on-write, or shared and so written through.
class Mapping : detail::Immovable {
 public:
  /// A shared range with a size creates or grows the file. Unless `keep_file` is called, that
  /// is undone with the mapping.
  Mapping(const std::filesystem::path& path, const FileRange& range, bool shared);
  /// All of an open file's bytes, copy-on-write.
  explicit Mapping(const File& file);
  /// Shared bytes of a new file that has no name and lies in memory.
  explicit Mapping(std::size_t bytes);
  /// A shared range of the file behind a descriptor, which stays the caller's.
  Mapping(int descriptor, const FileRange& range);
  ~Mapping();

  void keep_file() { undo_ = {}; }

  Span span() const { return {pages_ + lead_, size_, dtype_}; }
  std::uint64_t offset() const { return offset_; }
  /// A shared mapping keeps its file open, so that it can be sent to another process.
  int descriptor() const { return file_.value().descriptor(); }
  /// Returns when the changes are on the disk.
  void flush() const;

 private:
  /// What a mapping has done to its file.
  struct Undo {
    std::filesystem::path created;
    bool grown;
  };

  // Delegating to this makes the destructor run if the others throw.
  Mapping(std::string name, const FileRange& range);
  [[noreturn]] void fail(int error, std::string_view doing) const;
  void map(const File& file, bool shared);
  void reserve_space();
  void map_growing(std::filesystem::path path);
  std::size_t mapped_bytes() const { return lead_ + size_ * element_size(dtype_); }

  std::filesystem::path path_;  // Empty for shared memory.
  std::string name_;
  DType dtype_;
  std::uint64_t offset_ = 0;
  std::optional<File> file_;
  Undo undo_{};
  std::size_t size_ = 0;
  std::byte* pages_ = nullptr;
  std::size_t lead_ = 0;  // From the start of the first page to the first element.
};

}  // namespace tonnage::os
