#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "io/source.hpp"

namespace tonnage::formats {

/// Reads a file's small fields one after another, with few system calls.
class Cursor {
 public:
  static constexpr std::size_t bytes_after_a_jump = 512;

  /// The file outlives this. `what` names the fields in messages.
  Cursor(const io::Source& file, std::string_view what) : file_(file), what_(what) {}

  std::uint64_t offset() const { return offset_; }
  std::uint64_t bytes_left() const { return file_.size() - std::min(offset_, file_.size()); }
  void seek(std::uint64_t offset) { offset_ = offset; }

  /// The bytes last until the next call. Throws FormatError if the file ends before them.
  std::string_view take(std::size_t bytes);

  template <class Number>
  Number number() {
    Number value{};
    take(sizeof(value)).copy(reinterpret_cast<char*>(&value), sizeof(value));
    return value;
  }

 private:
  const io::Source& file_;
  std::string_view what_;
  std::uint64_t offset_ = 0;
  std::string buffer_;
  std::uint64_t buffer_offset_ = 0;
};

}  // namespace tonnage::formats
