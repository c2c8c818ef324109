// Allocators that wrap any other.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <tonnage/allocator.hpp>
#include <tonnage/export.hpp>

namespace tonnage {

/// Passes every call on. A wrapper that counts bytes overrides the four calls that change them.
class TONNAGE_API AllocatorWrapper : public Allocator {
 public:
  /// Throws ValueError for null.
  explicit AllocatorWrapper(std::shared_ptr<Allocator> upstream);

  Device device() const override;
  void* allocate(std::size_t bytes, const Stream& stream) override;
  void deallocate(void* data, std::size_t bytes, const Stream& stream) noexcept override;
  void* allocate_growable(std::size_t bytes, std::size_t max_bytes, const Stream& stream) override;
  bool grow(void* data, std::size_t bytes, std::size_t new_bytes, const Stream& stream) override;
  std::optional<std::size_t> reserved_bytes() const override;
  void trim() override;

 private:
  std::shared_ptr<Allocator> upstream_;
};

/// Throws OutOfMemoryError rather than let the bytes asked for through it exceed `limit`.
TONNAGE_API std::shared_ptr<Allocator> limit_allocator(std::shared_ptr<Allocator> upstream,
                                                       std::size_t limit);

struct Statistics {
  /// As asked for, without rounding.
  std::size_t live_bytes;
  std::size_t peak_live_bytes;
  /// The upstream's figure, or the live bytes if it has none.
  std::size_t reserved_bytes;
  std::size_t peak_reserved_bytes;
  std::size_t allocations;
  std::size_t deallocations;
};

class TONNAGE_API StatisticsAllocator : public AllocatorWrapper {
 public:
  using AllocatorWrapper::AllocatorWrapper;
  static std::shared_ptr<StatisticsAllocator> create(std::shared_ptr<Allocator> upstream);

  virtual Statistics statistics() const = 0;
  /// Lowers the peaks to the present figures.
  virtual void reset_peaks() = 0;
};

/// For debugging. It reports writes up to 256 bytes before or after a block, frees of the wrong
/// size or of what is not allocated, and, when it is destroyed, leaks. Freeing waits for the
/// stream, and allocating during a graph capture is refused.
///
/// `report` gets one line for each fault. Without one, the line goes to stderr and the program
/// aborts.
TONNAGE_API std::shared_ptr<Allocator> guard_allocator(
    std::shared_ptr<Allocator> upstream, std::function<void(const std::string&)> report = {});

/// Writes a trace for `tonnage replay`. Growth in place appears as a free and an allocation.
class TONNAGE_API RecordingAllocator : public AllocatorWrapper {
 public:
  using AllocatorWrapper::AllocatorWrapper;
  /// Replaces the file. Throws SystemError.
  static std::shared_ptr<RecordingAllocator> create(std::shared_ptr<Allocator> upstream,
                                                    const std::filesystem::path& path);

  /// Throws SystemError if any write has failed. Destruction flushes too, but can't report.
  virtual void flush() = 0;
};

}  // namespace tonnage
