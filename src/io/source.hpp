// A source is bytes that can be read at any offset: a local file, memory, a caller's file object,
// a file on a server, or an archive's entry. Formats parse sources, and the engine reads tensors
// from them.
//
// A source lasts as long as its checkpoint, and any thread may read it. A job first says what it
// will need, and reads from the source that it gets back, which suits those ranges and lasts only
// for the job. Inflating and checking CRCs are sources that wrap another.
//
// A source has one version. Whoever has read from it calls `check_unchanged` before using the
// bytes, so a change in the middle is an error that names the source, and never a mixture.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/source.hpp>
#include <vector>

#include "core/byte_range.hpp"

namespace tonnage::os {
class File;
class PageBuffers;
}  // namespace tonnage::os

namespace tonnage::detail {
struct Elements;
}

namespace tonnage::io {

using detail::ByteRange;

/// No source is longer, so the sum of two offsets or sizes doesn't overflow.
inline constexpr std::uint64_t max_source_bytes = std::uint64_t{1} << 62;

/// What a job will read of one source.
struct Demand {
  /// Adds `count` bytes, which are some or all of `elements`.
  void add(const detail::Elements& elements, std::size_t count);

  std::size_t bytes = 0;
  /// From the first of those bytes to the last.
  ByteRange range{};
  /// The offsets of a few of those bytes, one for each `spacing` bytes.
  std::vector<std::uint64_t> samples{};
  std::size_t spacing = 256 * detail::kib;
};

/// Which of an archive's CRCs a job checks.
enum class Checks {
  of_a_load,  // What the format's own tool checks.
  all,        // The descriptions, and each entry that is touched. A new file would hide the damage.
};

class Fetcher;

/// How a job reads all its sources.
struct ReadMode {
  /// If set, a cold local file is read past the page cache, through these buffers.
  os::PageBuffers* direct = nullptr;
  Checks checks = Checks::of_a_load;
  /// The job's sources on a server share this, and the first of them makes it.
  mutable std::shared_ptr<Fetcher> fetcher{};
};

/// How a source is read fastest. The defaults suit a cached file, whose bytes then go through a
/// buffer that stays in the core's own cache.
struct Pace {
  /// The size of one read.
  std::size_t step_bytes = 128 * detail::kib;
  /// Gaps up to this size are cheaper to read than to skip.
  std::size_t gap_bytes = 4 * detail::kib;
  /// Whether reads wait for a disk or a network, so that more threads than cores gain.
  bool waits = false;
  /// Whether reads must come in order to be quick, and so from one thread.
  bool is_sequential = false;
  /// Whether each read that wasn't expected waits for a round trip to a server.
  bool is_remote = false;
};

class Source;
using SourcePtr = std::shared_ptr<const Source>;

class Source : detail::Immovable {
 public:
  virtual ~Source() = default;

  /// What messages call the source.
  virtual const std::string& name() const = 0;
  /// The source's path in its store. One that lies in no store has its name as its path.
  virtual const std::filesystem::path& path() const = 0;
  /// The size when the source was opened.
  virtual std::uint64_t size() const = 0;
  /// Text that differs between two versions of the same path.
  virtual std::string version() const = 0;
  /// Throws FormatError if the source has been written since it was opened.
  virtual void check_unchanged() const = 0;

  /// Reads all of a range within `size()`. An error names the source.
  virtual void read(void* dst, std::size_t bytes, std::uint64_t offset) const = 0;
  std::string read_text(std::uint64_t offset, std::size_t bytes) const;
  /// Throws FormatError unless the range lies within `size()`.
  void check_within(std::uint64_t offset, std::size_t bytes) const;

  /// The source through which one job reads its demand, and nothing else. This source and the
  /// mode's buffers must outlive the result.
  virtual SourcePtr will_need(const Demand& demand, const ReadMode& mode) const;
  /// Tells a job's remote source of the next range that the job will read, before its first read.
  virtual void expect(ByteRange /*range*/) const {}
  /// Comes after a job's last read. Throws FormatError if what was read turns out to be damaged.
  virtual void finish() const {}
  virtual Pace pace() const { return {}; }

  /// The local file that has the same bytes at the same offsets, if its pages may be mapped and
  /// pinned in place of reads. Null for every other source.
  virtual const os::File* local_file() const { return nullptr; }
  /// Makes the checks that a load of the whole tensors at these offsets would, for a caller who
  /// gets their bytes in another way. Throws FormatError.
  virtual void check_tensors_at(std::span<const std::uint64_t> /*offsets*/) const {}
};

/// A source that stands on another, and has its name and version.
class Wrapper : public Source {
 public:
  explicit Wrapper(SourcePtr inner) : inner_(std::move(inner)) {}

  const std::string& name() const override { return inner_->name(); }
  const std::filesystem::path& path() const override { return inner_->path(); }
  std::uint64_t size() const override { return inner_->size(); }
  std::string version() const override { return inner_->version(); }
  void check_unchanged() const override { inner_->check_unchanged(); }

 protected:
  const Source& inner() const { return *inner_; }

 private:
  SourcePtr inner_;
};

/// A pointer that doesn't own `source`, which must outlive it.
inline SourcePtr borrowed(const Source& source) { return {SourcePtr(), &source}; }

/// The same bytes as `source`, which must outlive the result, for a parser that is about to read
/// these ranges one by one. A server gets the requests for all of them at once.
SourcePtr expecting(const Source& source, std::span<const ByteRange> ranges);

/// A range of `whole` as a source of its own, to be parsed. `whole` must outlive the result. Throws
/// FormatError if it ends before the range does.
SourcePtr part_of(const Source& whole, std::uint64_t offset, std::uint64_t bytes);

/// The source that a caller has described. Throws ValueError if it can't be read.
SourcePtr open_callers(const tonnage::Source& described);

}  // namespace tonnage::io
