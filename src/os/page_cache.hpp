// The system's cache of a file's pages: what it holds, filling it, and reaching it without a copy.
//
// Nothing here touches a mapped byte, so a file that is cut meanwhile raises no signal. All of it
// only gains speed: where the system refuses, plain reads serve, and name any real fault.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "core/byte_range.hpp"
#include "os/file.hpp"
#include "os/pages.hpp"

namespace tonnage::os {

/// Whether over a quarter of the bytes at these offsets are missing from the cache.
bool is_cold(const File& file, std::span<const std::uint64_t> samples);

/// Brings in the 2 MiB around `offset` as one huge page, where the kernel can (Linux 5.18). That
/// takes a tenth of the processor's time that a read would, if several threads read the file.
void cache_huge_page(const File& file, std::uint64_t offset);

/// A range of a file's cached pages, mapped read-only.
class CacheWindow {
 public:
  /// The range isn't empty, and is widened to whole pages.
  static std::optional<CacheWindow> map(const File& file, detail::ByteRange range);

  std::byte* data() const { return pages_.get(); }
  std::size_t size() const { return pages_.get_deleter().bytes; }
  /// Where a byte of the file lies.
  std::byte* at(std::uint64_t offset) const { return data() + (offset - offset_); }

  /// Reads the pages that are missing, and enters all of them in the process's page table.
  void populate() const;
  /// Keeps the addresses taken for good.
  void abandon() { static_cast<void>(pages_.release()); }  // NOLINT(*-unused-return-value)

 private:
  CacheWindow(std::byte* data, std::size_t bytes, std::uint64_t offset)
      : pages_(data, {bytes}), offset_(offset) {}

  OwnedPages pages_;
  std::uint64_t offset_;
};

}  // namespace tonnage::os
