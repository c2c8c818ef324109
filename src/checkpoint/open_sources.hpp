// Where the elements of a tensor, or of a slice of it, lie in a checkpoint's files.
#pragma once

#include <exception>
#include <map>
#include <memory>
#include <tonnage/interop/cleanup.hpp>
#include <vector>

#include "checkpoint/contents.hpp"
#include "os/page_buffers.hpp"
#include "transfer/context.hpp"

namespace tonnage::checkpoint {

/// The side names one of the contents' sources. Throws IndexError if the slice is not inside
/// the tensor.
detail::Elements elements_in_file(const Contents& contents, std::size_t tensor,
                                  const std::optional<Slice>& slice = {});

/// Leaves of `src` only the indices in `box`. Throws IndexError, whose message starts with `file`.
void narrow_to_box(detail::Elements& src, std::span<const Steps> box, const std::string& file);

/// Checks the CRCs that a load of these whole tensors would, for a caller that gets their bytes in
/// another way. Throws FormatError.
void check_tensors(const Contents& contents, std::span<const std::size_t> tensors);

/// What one job will read of each of a checkpoint's files.
class ReadRanges {
 public:
  explicit ReadRanges(const Contents& contents) : contents_(contents) {}

  /// Adds `count` of some elements in a file, or all of them.
  void add(const detail::Elements& elements, std::optional<std::size_t> count = {});
  std::size_t bytes() const { return bytes_; }
  /// Throws FormatError if one of the local files has been removed or replaced since it was opened.
  void refuse_removed_files() const;

 private:
  friend class OpenSources;

  void demand(const detail::Elements& elements, std::size_t count);

  const Contents& contents_;
  std::map<std::uint32_t, io::Demand> by_file_;
  std::size_t bytes_ = 0;
};

/// A checkpoint's files, as one job reads them.
class OpenSources : detail::Immovable {
 public:
  /// Throws FormatError if a file that the job reads has been written since it was opened.
  OpenSources(const ReadRanges& ranges, bool direct_if_cold,
              io::Checks checks = io::Checks::of_a_load);
  /// Asks for the sources' versions if the job has failed or was cancelled, as `finish` would have.
  /// That is how a caller's source learns that the reads are over, and a Python file object goes
  /// back to its position.
  ~OpenSources();

  /// For the job's context.
  const transfer::Sources& all() const { return sources_; }
  /// Comes after the job. Throws FormatError if a file that it read has been written since it was
  /// opened, or turns out to be damaged.
  void finish() const;

 private:
  void check_unchanged() const;

  os::PageBuffers buffers_;
  transfer::Sources sources_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace tonnage::checkpoint
