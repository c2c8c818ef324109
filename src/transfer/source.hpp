#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <tonnage/span.hpp>
#include <variant>

#include "cpu/convert.hpp"
#include "cpu/file_reader.hpp"
#include "cpu/overflow.hpp"
#include "transfer/chunks.hpp"
#include "transfer/meter.hpp"

namespace tonnage::transfer {

/// Elements in a file, at any offset. The caller keeps `reader` alive.
struct InFile {
  const cpu::FileReader* reader;
  std::uint64_t offset;
  DType dtype;
  bool big_endian = false;
  /// The elements between two gaps, and the bytes from one row's start to the next; or 0 and 0.
  std::size_t row_size = 0;
  std::size_t pitch = 0;
};

/// Elements in memory or in a file. Those that are read pass by `watch`, if there is one.
class Source {
 public:
  explicit Source(const Span& memory, cpu::OverflowWatch* watch = nullptr)
      : place_(memory), watch_(watch) {}
  explicit Source(const InFile& file, cpu::OverflowWatch* watch = nullptr)
      : place_(file), watch_(watch) {}

  DType dtype() const {
    return memory() != nullptr ? memory()->dtype() : std::get<InFile>(place_).dtype;
  }
  /// Null for a file.
  const Span* memory() const { return std::get_if<Span>(&place_); }
  cpu::OverflowWatch* watch() const { return watch_; }

  /// Fills `dst` from element `first` on, converting as needed. Neither side is on a GPU.
  void read(const Span& dst, std::size_t first, cpu::Stores stores) const;

 private:
  std::variant<Span, InFile> place_;
  cpu::OverflowWatch* watch_;
};

/// One copy in a batch. The source has as many elements as `dst`.
struct Piece {
  Span dst;
  Source src;
};

/// Tells the meter, if there is one, of a chunk that is done.
template <class Pieces>
void count(Meter* meter, const Pieces& pieces, std::span<const Segment> chunk) {
  if (meter != nullptr) {
    std::size_t bytes = 0;
    for (const Segment& segment : chunk) {
      bytes += segment.size * element_size(pieces[segment.piece].src.dtype());
    }
    meter->add(bytes);
  }
}

}  // namespace tonnage::transfer
