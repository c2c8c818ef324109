// How a file's bytes arrive. Each job chooses a source for each of its files:
//
// - a cached file is read in small steps, or its pages are pinned where they lie;
// - a cold one is brought into the page cache in huge pages, by many threads;
// - or, if the job asks for that, it is read past the cache;
// - an archive's deflated entries are inflated (inflate.hpp), and the CRCs of its stored ones are
//   checked (checksum.hpp).
//
// All give the same bytes, and a file that has been cut is an error and not a signal.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <tonnage/interop/sizes.hpp>
#include <vector>

#include "core/elements.hpp"
#include "os/file.hpp"
#include "os/page_buffers.hpp"
#include "os/page_cache.hpp"

namespace tonnage::transfer {

/// What a job will read of one file.
struct Demand {
  /// Adds `count` bytes, which are some or all of `elements`.
  void add(const detail::Elements& elements, std::size_t count);

  std::size_t bytes = 0;
  /// From the first of them to the last.
  os::ByteRange range{};
  /// The offsets of a few of them, one for each `spacing` bytes.
  std::vector<std::uint64_t> samples{};
  std::size_t spacing = 256 * detail::kib;
};

/// Calls are safe from any thread.
class ByteSource {
 public:
  /// Given `direct` buffers, a cold file is read past the page cache. The caller keeps them and
  /// `file` alive.
  static std::unique_ptr<ByteSource> choose(const os::File& file, const Demand& demand,
                                            os::PageBuffers* direct);

  ByteSource(const ByteSource&) = delete;
  ByteSource& operator=(const ByteSource&) = delete;
  virtual ~ByteSource() = default;

  /// Whether reads wait for a disk.
  bool is_cold() const { return is_cold_; }
  /// The size of read that is fastest.
  std::size_t step_bytes() const;
  /// Gaps up to this size are cheaper to read than to skip.
  std::size_t gap_bytes() const;

  /// Reads all of a range within the demand. Throws as `File::read` does.
  virtual void read(std::byte* dst, std::size_t bytes, std::uint64_t offset) const = 0;
  /// The bytes where they already lie in memory, if they do.
  virtual std::optional<os::CacheWindow> window(os::ByteRange /*range*/) const { return {}; }
  /// Whether reads must come in order to be quick, and so from one thread.
  virtual bool is_sequential() const { return false; }
  /// Comes after the last read. Throws FormatError if what was read turns out to be damaged.
  virtual void finish() const {}

 protected:
  explicit ByteSource(bool is_cold) : is_cold_(is_cold) {}

 private:
  bool is_cold_;
};

}  // namespace tonnage::transfer
