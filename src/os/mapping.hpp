#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/span.hpp>

#include "os/file.hpp"
#include "os/pages.hpp"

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

  Span span() const { return {pages_.get() + lead_, *range_.size, range_.dtype}; }
  std::uint64_t offset() const { return range_.offset; }
  /// A shared mapping keeps its file open, so that it can be sent to another process.
  int descriptor() const { return file_.value().descriptor(); }
  /// Returns when the changes to a shared mapping are on the disk.
  void flush() const;

 private:
  /// What a mapping has done to its file.
  struct Undo {
    std::filesystem::path created;
    bool grown;
  };

  // Delegating to this makes the destructor run if the others throw.
  explicit Mapping(const FileRange& range) : range_(range) {}
  void open_to_grow(std::filesystem::path path);
  void map(const File& file, bool shared);
  void reserve_space();
  std::size_t bytes() const { return detail::byte_size(*range_.size, range_.dtype); }

  FileRange range_;  // It has its size once the file is open.
  std::optional<File> file_;
  Undo undo_{};
  OwnedPages pages_;
  std::size_t lead_ = 0;  // From the start of the first page to the first element.
};

}  // namespace tonnage::os
