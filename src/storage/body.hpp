// What a Storage handle points to, and how calls hold it still.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>
#include <tonnage/storage.hpp>

#include "memory/block.hpp"
#include "memory/shared.hpp"

namespace tonnage::detail {

/// Keeps a storage's memory alive and in place: `resize` is refused while one exists.
class Lease : Immovable {
 public:
  /// Throws StateError during a resize.
  explicit Lease(const Storage& storage);
  ~Lease();

  const Span& span() const { return span_; }
  memory::Block& block() const;

  /// The span, once the storage is ready for a call with `stream`, or for one without.
  const Span& ordered(const Stream& stream) const;

  /// The lease that a view holds as long as it lives, or null.
  static const Lease* of_view(const Storage& storage);
  static StorageBody& body_of(const Storage& storage) { return *storage.body_; }
  static Storage handle_to(std::shared_ptr<StorageBody> body) { return Storage(std::move(body)); }
  /// The body that has the block.
  static StorageBody& owner_of(const Storage& storage);
  /// For a storage that some lease holds still.
  static Span span_of(const Storage& storage);

 private:
  static Span acquire(StorageBody& owner, const Storage& storage);

  std::shared_ptr<StorageBody> owner_;  // The storage itself, or the one that it views.
  Span span_;
};

struct StorageBody {
  static constexpr std::ptrdiff_t resizing = -1;

  StorageBody(DType dtype, Device device) : dtype(dtype), device(device) {}
  StorageBody(std::size_t size, DType dtype, std::unique_ptr<memory::Block> block)
      : dtype(dtype),
        device(block->device()),
        data(block->data()),
        size(size),
        block(std::move(block)) {}

  const DType dtype;
  const Device device;
  std::atomic<void*> data = nullptr;
  std::atomic<std::size_t> size = 0;
  bool read_only = false;
  std::atomic<bool> address_is_fixed = false;
  std::atomic<const char*> fixed_as = nullptr;          // What it is, if that rules out a resize.
  std::atomic<const memory::Shared*> shared = nullptr;  // Which the block keeps alive.

  // A body has either a block, or a lease on the body that has it.
  std::unique_ptr<memory::Block> block;
  std::optional<Lease> viewed;
  std::atomic<std::ptrdiff_t> leases = 0;  // Or `resizing`.
  std::atomic<bool> changing = false;      // Set for all of a resize, even one that allows leases.
};

/// The body's block keeps `memory` alive.
void mark_shared(StorageBody& body, const memory::Shared& memory);

/// For a storage that the caller holds still.
inline Span bytes_of(const Storage& storage) {
  return {storage.data(), storage.nbytes(), DType::uint8, storage.device()};
}

}  // namespace tonnage::detail
