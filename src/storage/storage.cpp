#include <fmt/format.h>

#include <tonnage/copy.hpp>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/pool.hpp>
#include <tonnage/region.hpp>
#include <tonnage/storage.hpp>
#include <utility>

#include "core/stream_state.hpp"
#include "memory/defaults.hpp"
#include "storage/body.hpp"
#include "transfer/run.hpp"

namespace tonnage {
namespace {

using detail::Lease;
using detail::StorageBody;

std::shared_ptr<StorageBody> allocate_body(std::size_t size, DType dtype,
                                           std::shared_ptr<Allocator> allocator,
                                           const Stream& stream) {
  if (!allocator) {
    throw ValueError("a storage's allocator can't be null");
  }
  auto block =
      std::make_unique<memory::Block>(std::move(allocator), detail::byte_size(size, dtype), stream);
  const Span checked(block->data(), size, dtype, block->device());
  return std::make_shared<StorageBody>(checked.size(), dtype, std::move(block));
}

/// The caller holds a lease on `storage`, of which `span` is a part.
std::shared_ptr<StorageBody> view_body(const Storage& storage, const Span& span) {
  auto body = std::make_shared<StorageBody>(span.dtype(), span.device());
  body->viewed.emplace(storage);
  body->data = const_cast<void*>(span.data());
  body->read_only = storage.is_read_only();
  body->fixed_as = "a view";
  body->size = span.size();
  return body;
}

/// Lives for ever, so its handles count nothing.
std::shared_ptr<StorageBody> moved_from_body(DType dtype) {
  static const auto* const bodies = new auto(detail::dtype_column([](auto row) {
    const Storage empty(0, row.dtype, default_pool(Device::cpu()));
    return view_body(empty, Lease(empty).span());
  }));
  return {std::shared_ptr<void>(), (*bodies)[static_cast<std::size_t>(dtype)].get()};
}

/// If there is no memory for a process's first move, that is a copy.
std::shared_ptr<StorageBody> move_body(std::shared_ptr<StorageBody>& body) noexcept {
  try {
    return std::exchange(body, moved_from_body(body->dtype));
  } catch (const std::exception&) {
    return body;
  }
}

Span element(const Span& span, std::size_t index) {
  if (index >= span.size()) {
    throw IndexError(
        fmt::format("index {} is out of range for a storage of {} elements", index, span.size()));
  }
  return span.subspan(index, 1);
}

}  // namespace

Storage::Storage(std::shared_ptr<StorageBody> body) : body_(std::move(body)) {}

Storage::Storage(Storage&& other) noexcept : body_(move_body(other.body_)) {}

Storage& Storage::operator=(Storage&& other) noexcept {
  body_ = move_body(other.body_);
  return *this;
}

Storage::Storage(DType dtype, Device device) : Storage(0, dtype, device) {}

Storage::Storage(std::size_t size, DType dtype, Device device, const Stream& stream)
    : Storage(size, dtype, memory::borrow_default_allocator(device), stream) {}

Storage::Storage(std::size_t size, DType dtype, std::shared_ptr<Allocator> allocator,
                 const Stream& stream)
    : body_(allocate_body(size, dtype, std::move(allocator), stream)) {}

Storage::Storage(const Span& values, DType dtype, Device device, const Stream& stream)
    : Storage(values.size(), dtype, device, stream) {
  copy(*this, values, stream);
}

std::size_t Storage::size() const noexcept { return body_->size; }
std::size_t Storage::nbytes() const noexcept { return size() * element_size(dtype()); }
DType Storage::dtype() const noexcept { return body_->dtype; }
Device Storage::device() const noexcept { return body_->device; }
void* Storage::data() const noexcept { return body_->data; }
bool Storage::is_view() const noexcept { return body_->viewed.has_value(); }
bool Storage::is_read_only() const noexcept { return body_->read_only; }
bool Storage::is_shared() const noexcept { return Lease::owner_of(*this).shared != nullptr; }
bool Storage::is_resizable() const noexcept { return body_->fixed_as == nullptr; }
Span Storage::span() const { return Lease(*this).span(); }

Scalar Storage::get(std::size_t index, const Stream& stream) const {
  detail::refuse_capture(stream, "reading an element");
  const Lease lease(*this);
  alignas(8) std::array<std::byte, 16> value{};
  transfer::copy(Span(value.data(), 1, dtype()), element(lease.ordered(stream), index), stream);
  return {dtype(), value.data()};
}

void Storage::set(std::size_t index, const Scalar& value, const Stream& stream) const {
  const Lease lease(*this);
  transfer::fill(element(lease.ordered(stream), index), value, stream);
}

void Storage::fill(const Scalar& value, const Stream& stream) const {
  const Lease lease(*this);
  transfer::fill(lease.ordered(stream), value, stream);
}

Storage Storage::view(std::size_t offset, std::size_t size) const {
  const Lease lease(*this);
  return Storage(view_body(*this, lease.span().subspan(offset, size)));
}

Storage Storage::view(DType dtype) const {
  const Lease lease(*this);
  const std::size_t bytes = lease.span().nbytes();
  if (bytes % element_size(dtype) != 0) {
    throw ValueError(fmt::format("can't view {} bytes as {}, whose elements have {} each", bytes,
                                 name(dtype), element_size(dtype)));
  }
  return Storage(view_body(*this, Span(data(), bytes / element_size(dtype), dtype, device())));
}

Storage Storage::clone(const Stream& stream) const {
  const Lease lease(*this);
  // A copy that was made to outlast a region's sleep must not lie in the region.
  const std::shared_ptr<Allocator>& own = lease.block().allocator();
  const bool is_in_region = dynamic_cast<const Region*>(own.get()) != nullptr;
  Storage result(lease.span().size(), dtype(), is_in_region ? default_allocator(device()) : own,
                 stream);
  copy(result, lease.ordered(stream), stream);
  return result;
}

Storage Storage::to(Device device, DType dtype, const Stream& stream) const {
  if (detail::resolve(device) == this->device() && dtype == this->dtype()) {
    return *this;
  }
  const Lease lease(*this);
  Storage result(lease.span().size(), dtype, device, stream);
  copy(result, lease.ordered(stream), stream);
  return result;
}

void Storage::record_stream(const Stream& stream) const {
  if (!stream) {
    throw ValueError("record_stream needs a stream");
  }
  Lease(*this).block().declare(stream);
}

}  // namespace tonnage
