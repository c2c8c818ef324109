// Takes the CRCs of some ranges of a file as they are written.
//
// Each thread takes the CRC of its piece while the bytes are in its cache, and `crcs` combines the
// pieces. So the threads may write in any order, and nothing is read back.
#pragma once

#include <cstdint>
#include <vector>

#include "io/checksum.hpp"
#include "io/sink.hpp"

namespace tonnage::io {

class ChecksumSink final : public Sink {
 public:
  /// `sink` must outlive this. The ranges are in order, and each of their bytes is written once.
  ChecksumSink(Sink& sink, std::vector<detail::ByteRange> ranges)
      : sink_(sink), ranges_(std::move(ranges)) {}

  bool takes_any_order() const override { return sink_.takes_any_order(); }
  bool is_seen_at_once() const override { return sink_.is_seen_at_once(); }
  bool is_as_fast_as_memory() const override { return sink_.is_as_fast_as_memory(); }
  void write(std::uint64_t offset, std::string_view bytes) override;
  void fill(std::uint64_t offset, std::size_t size, const Filler& filler) override;
  void finish() override { sink_.finish(); }

  /// The CRC of each range, once all of them are written.
  std::vector<std::uint32_t> crcs() const;

 private:
  void take_crcs(std::uint64_t offset, const void* data, std::size_t size);

  Sink& sink_;
  std::vector<detail::ByteRange> ranges_;
  PieceCrcs pieces_;
};

}  // namespace tonnage::io
