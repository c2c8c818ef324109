#pragma once

#include <memory>
#include <tonnage/export.hpp>
#include <tonnage/span.hpp>

namespace tonnage {

/// Pins the caller's own host memory while it lives, so that copies with it can be queued.
/// Destroy it before the memory, and after that work is done. Unpinning waits for the whole GPU.
class TONNAGE_API Pinning {
 public:
  /// Throws ValueError unless `memory` is writable and on `cpu`, DeviceError if part of it is
  /// pinned already, and OutOfMemoryError if the system won't pin it.
  explicit Pinning(const Span& memory);

  /// The same elements, on the device `pinned`.
  const Span& span() const noexcept { return span_; }

 private:
  struct TONNAGE_API Unpin {
    int device;
    void operator()(void* data) const noexcept;
  };

  Span span_;
  std::unique_ptr<void, Unpin> pinned_;
};

}  // namespace tonnage
