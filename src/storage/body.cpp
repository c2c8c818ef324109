#include "storage/body.hpp"

#include <tonnage/error.hpp>

namespace tonnage::detail {

Lease::Lease(const Storage& storage)
    : owner_(storage.is_view() ? storage.body_->viewed->owner_ : storage.body_),
      span_(acquire(*owner_, storage)) {}

Lease::~Lease() { --owner_->leases; }

const Lease* Lease::of_view(const Storage& storage) {
  const std::optional<Lease>& viewed = storage.body_->viewed;
  return viewed ? &*viewed : nullptr;
}

StorageBody& Lease::owner_of(const Storage& storage) {
  return storage.is_view() ? *storage.body_->viewed->owner_ : *storage.body_;
}

Span Lease::span_of(const Storage& storage) {
  const StorageBody& body = *storage.body_;
  void* const data = body.data;
  return body.read_only ? Span(static_cast<const void*>(data), body.size, body.dtype, body.device)
                        : Span(data, body.size, body.dtype, body.device);
}

Span Lease::acquire(StorageBody& owner, const Storage& storage) {
  std::ptrdiff_t leases = owner.leases;
  do {
    if (leases == StorageBody::resizing) {
      throw StateError("can't use a storage while another call resizes it");
    }
  } while (!owner.leases.compare_exchange_weak(leases, leases + 1));
  try {
    return span_of(storage);
  } catch (...) {
    --owner.leases;
    throw;
  }
}

memory::Block& Lease::block() const { return *owner_->block; }

const Span& Lease::ordered(const Stream& stream) const {
  block().order(stream);
  return span_;
}

void mark_shared(StorageBody& body, const memory::Shared& memory) {
  body.fixed_as = "shared memory";
  body.shared = &memory;
}

}  // namespace tonnage::detail
