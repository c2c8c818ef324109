#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <tonnage/allocator.hpp>
#include <tonnage/device.hpp>
#include <tonnage/dtype.hpp>
#include <tonnage/export.hpp>
#include <tonnage/scalar.hpp>
#include <tonnage/span.hpp>
#include <tonnage/stream.hpp>

namespace tonnage {

namespace detail {
struct StorageBody;
class Lease;
}  // namespace detail

struct MapOptions {
  /// In elements. Without one, all of the file from the offset.
  std::optional<std::size_t> size{};
  /// In bytes. On `cpu` it must suit the dtype's alignment.
  std::uint64_t offset = 0;
  /// Writes go to the file, which is created or grown to hold `size`, with its disk space
  /// reserved, and which stays open. Otherwise they stay private, and the file may be read-only.
  bool shared = false;
  /// Any but `cpu` loads the range into a new storage there, and can't be shared.
  Device device = Device::cpu();
  Stream stream{};
};

/// A reference-counted handle to elements of one dtype on one device. Copies of a handle share
/// the elements, and a const handle can still write them, as with a pointer.
///
/// A call without a stream runs after the work on the legacy default stream and on the streams
/// that the storage remembers, and is complete when it returns. With one, it is ordered on that
/// stream.
class TONNAGE_API Storage {
 public:
  Storage() : Storage(DType::float32) {}
  explicit Storage(DType dtype, Device device = Device::cpu());
  /// The elements are not initialised.
  Storage(std::size_t size, DType dtype, Device device = Device::cpu(), const Stream& stream = {});
  Storage(std::size_t size, DType dtype, std::shared_ptr<Allocator> allocator,
          const Stream& stream = {});
  /// A converted copy of `values`.
  Storage(const Span& values, DType dtype, Device device = Device::cpu(),
          const Stream& stream = {});

  // These three take contiguous memory, and are read-only if the span is. If one throws, the
  // memory is still the caller's.

  /// Calls `deleter` with the pointer exactly once, when the last handle is gone or a resize has
  /// moved the data, and queued work has ended. That may be within a later call, in any thread.
  static Storage adopt(const Span& memory, std::function<void(void*)> deleter,
                       const Stream& stream = {});
  /// `allocator` gave exactly these bytes, and gets them back.
  static Storage adopt(const Span& memory, std::shared_ptr<Allocator> allocator,
                       const Stream& stream = {});
  /// The caller keeps the memory alive while the storage, or work queued on it, lasts.
  static Storage borrow(const Span& memory, const Stream& stream = {});

  /// Throws SystemError, or ValueError if the file doesn't hold the range. As with any mapping,
  /// touching a part that someone has cut from the file is a SIGBUS.
  static Storage map_file(const std::filesystem::path& path, DType dtype,
                          const MapOptions& options = {});

  Storage(const Storage&) = default;
  Storage& operator=(const Storage&) = default;
  /// A handle that was moved from is an empty view on the host.
  Storage(Storage&& other) noexcept;
  Storage& operator=(Storage&& other) noexcept;
  ~Storage() = default;

  std::size_t size() const noexcept;
  std::size_t nbytes() const noexcept;
  bool empty() const noexcept { return size() == 0; }
  DType dtype() const noexcept;
  /// A GPU always has its index here.
  Device device() const noexcept;
  /// Valid until the next resize. May be null when the size is 0.
  void* data() const noexcept;
  bool is_view() const noexcept;
  bool is_read_only() const noexcept;
  /// Whether writes reach a file, or other processes.
  bool is_shared() const noexcept;
  /// False for views, and for borrowed, mapped and read-only memory.
  bool is_resizable() const noexcept;
  /// Valid until the next resize. Calls on it know nothing of the storage's streams.
  Span span() const;

  /// Waits for the value, with a stream too. Throws IndexError.
  Scalar get(std::size_t index, const Stream& stream = {}) const;
  /// Converts `value` to the storage's dtype. Throws IndexError.
  void set(std::size_t index, const Scalar& value, const Stream& stream = {}) const;
  void fill(const Scalar& value, const Stream& stream = {}) const;

  /// A range of the same memory, which it keeps alive. Throws IndexError.
  Storage view(std::size_t offset, std::size_t size) const;
  /// The same bytes as another dtype. Throws ValueError if their size or alignment doesn't suit.
  Storage view(DType dtype) const;

  /// Changes the number of elements and keeps the leading ones. Every handle sees the change.
  /// Throws StateError, changing nothing, unless `is_resizable()`. Unless it grows within
  /// `reserve`, it does so too while a view, an Array, a CUDA graph or a running call uses the
  /// storage.
  void resize(std::size_t size, const Stream& stream = {}) const;
  /// Sets addresses aside, so that no resize up to `max_size` moves the data. This call itself may
  /// move it, and is then refused as `resize` is. Pinned memory, and allocators that can't map
  /// pages, take all the memory at once.
  void reserve(std::size_t max_size, const Stream& stream = {}) const;

  /// An independent copy, from the same allocator, unless that is a Region.
  Storage clone(const Stream& stream = {}) const;
  /// A converted copy, or this storage itself if it has that device and dtype already.
  Storage to(Device device, DType dtype, const Stream& stream = {}) const;
  Storage to(Device device, const Stream& stream = {}) const { return to(device, dtype(), stream); }
  Storage to(DType dtype, const Stream& stream = {}) const { return to(device(), dtype, stream); }

  /// Returns when a shared mapping's changes are on the disk. Throws StateError on other storages.
  void flush() const;

  /// Declares that the caller's own work on `stream` uses this memory. It is not reused until
  /// that work is done, and calls without a stream wait for it.
  void record_stream(const Stream& stream) const;

 private:
  friend class detail::Lease;
  explicit Storage(std::shared_ptr<detail::StorageBody> body);

  std::shared_ptr<detail::StorageBody> body_;
};

}  // namespace tonnage
