#pragma once

#include <cstddef>
#include <memory>
#include <tonnage/device.hpp>
#include <tonnage/export.hpp>
#include <tonnage/stream.hpp>

namespace tonnage {

/// A source of memory on one device. Calls come from any thread, with no lock held.
///
/// On a GPU the calls are ordered on `stream`. Host and pinned allocators are given no stream.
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
};

/// The allocator of storages that are given none. Throws DeviceError where there is no such GPU.
TONNAGE_API std::shared_ptr<Allocator> default_allocator(Device device);

}  // namespace tonnage
