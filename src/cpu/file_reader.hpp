#pragma once

#include <optional>

#include "cpu/file.hpp"

namespace tonnage::cpu {

/// How one job reads a file: in the steps that suit a cached file or a cold one, and perhaps past
/// the page cache.
class FileReader {
 public:
  /// Of the buffers for `read_direct`, which also have this much to spare at both ends.
  static constexpr std::size_t alignment = 4096;

  /// The job reads `bytes` in all. The caller keeps `file` open.
  FileReader(const File& file, std::size_t bytes, bool direct_if_cold);

  const File& file() const { return file_; }
  /// The size of read that is fastest.
  std::size_t step_bytes() const;
  /// Gaps up to this size are cheaper to read than to skip.
  std::size_t gap_bytes() const;
  bool is_direct(std::size_t bytes) const;

  /// For a size that `is_direct`. Returns where in `buffer` the bytes lie.
  std::byte* read_direct(std::byte* buffer, std::size_t bytes, std::uint64_t offset) const;

 private:
  const File& file_;
  bool cold_;
  std::optional<File> direct_;
};

}  // namespace tonnage::cpu
