#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <tonnage/span.hpp>

#include "cpu/convert.hpp"
#include "cpu/file.hpp"

namespace tonnage::transfer {

/// Elements that the host's threads can read: in host memory, or in a file at any offset.
class Source {
 public:
  explicit Source(const Span& memory) : dtype_(memory.dtype()), memory_(memory) {}
  /// The caller keeps `file` open.
  Source(const cpu::File& file, std::uint64_t offset, DType dtype)
      : dtype_(dtype), file_(&file), offset_(offset) {}

  DType dtype() const { return dtype_; }

  /// Fills `dst`, which is in host memory, from element `first` on, converting as needed.
  void read(const Span& dst, std::size_t first, cpu::Stores stores) const;

 private:
  DType dtype_;
  std::optional<Span> memory_;
  const cpu::File* file_ = nullptr;
  std::uint64_t offset_ = 0;
};

/// One copy in a batch. The source has as many elements as `dst`.
struct Piece {
  Span dst;
  Source src;
};

}  // namespace tonnage::transfer
