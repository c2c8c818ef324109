#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <tonnage/device.hpp>
#include <tonnage/export.hpp>
#include <tonnage/stream.hpp>

namespace tonnage {

/// A source of memory on one device. Calls come from any thread, with no lock held.
///
/// On a GPU the calls are ordered on `stream`, or without one on the legacy default stream.
/// Storages give host and pinned allocators no stream, and free only once all work is done.
class TONNAGE_API Allocator {
 public:
  Allocator() = default;
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;
  virtual ~Allocator() = default;

  virtual Device device() const = 0;

  /// Returns `bytes` (never 0) that work on `stream` may use, aligned to 256 on a GPU and to 64
  /// on the host. Throws OutOfMemoryError.
  virtual void* allocate(std::size_t bytes, const Stream& stream) = 0;

  /// Work already queued on `stream` may still use the memory. All other work on it is done.
  virtual void deallocate(void* data, std::size_t bytes, const Stream& stream) noexcept = 0;

  /// As `allocate`, with addresses set aside so that `grow` succeeds up to `max_bytes` while
  /// there is memory. Null if the allocator can't do that.
  virtual void* allocate_growable(std::size_t /*bytes*/, std::size_t /*max_bytes*/,
                                  const Stream& /*stream*/) {
    return nullptr;
  }

  /// Makes a block larger where it lies, or returns false. Throws OutOfMemoryError.
  virtual bool grow(void* /*data*/, std::size_t /*bytes*/, std::size_t /*new_bytes*/,
                    const Stream& /*stream*/) {
    return false;
  }

  /// What it holds from the system, in use or not, if it knows.
  virtual std::optional<std::size_t> reserved_bytes() const { return std::nullopt; }

  /// Gives unused memory back to the system. It may wait for queued work.
  virtual void trim() {}
};

/// The allocator of storages that are given none: `default_pool(device)`, unless it was replaced
/// or the thread has entered a Region. Throws DeviceError where there is no such GPU.
TONNAGE_API std::shared_ptr<Allocator> default_allocator(Device device);

/// Null restores the pool. Storages that exist keep their allocator. Throws ValueError if the
/// allocator is for another device.
TONNAGE_API void set_default_allocator(Device device, std::shared_ptr<Allocator> allocator);

// CUDA's own allocators. Freeing with the first or the last waits for the whole GPU.

/// For CUDA-aware MPI and legacy IPC, which can't take the pool's mapped pages.
TONNAGE_API std::shared_ptr<Allocator> cuda_malloc_allocator(Device device = Device::cuda());
/// Refuses to allocate during a graph capture.
TONNAGE_API std::shared_ptr<Allocator> cuda_malloc_async_allocator(Device device = Device::cuda());
TONNAGE_API std::shared_ptr<Allocator> cuda_managed_allocator(Device device = Device::cuda());

}  // namespace tonnage
