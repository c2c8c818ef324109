#pragma once

#include <cstddef>
#include <initializer_list>
#include <span>
#include <string>
#include <tonnage/error.hpp>
#include <tonnage/storage.hpp>

namespace tonnage {

/// A Storage whose dtype is known at compile time. It converts to Storage, sharing the elements.
template <Element T>
class TypedStorage : public Storage {
 public:
  TypedStorage() : Storage(dtype_of<T>) {}
  explicit TypedStorage(Device device) : Storage(dtype_of<T>, device) {}

  /// The elements are not initialised.
  explicit TypedStorage(std::size_t size, Device device = Device::cpu(), const Stream& stream = {})
      : Storage(size, dtype_of<T>, device, stream) {}

  TypedStorage(std::size_t size, std::shared_ptr<Allocator> allocator, const Stream& stream = {})
      : Storage(size, dtype_of<T>, std::move(allocator), stream) {}

  explicit TypedStorage(std::span<const T> values, Device device = Device::cpu(),
                        const Stream& stream = {})
      : Storage(Span(values.data(), values.size()), dtype_of<T>, device, stream) {}

  TypedStorage(std::initializer_list<T> values, Device device = Device::cpu(),
               const Stream& stream = {})
      : TypedStorage(std::span<const T>(values.begin(), values.size()), device, stream) {}

  /// Another handle to `storage`. Throws TypeError if its dtype differs.
  explicit TypedStorage(const Storage& storage) : Storage(storage) {
    if (dtype() != dtype_of<T>) {
      throw TypeError("the storage holds " + std::string(name(dtype())) + ", not " +
                      std::string(name(dtype_of<T>)) + "; convert it with to(), or use view()");
    }
  }

  T* data() const noexcept { return static_cast<T*>(Storage::data()); }

  T get(std::size_t index, const Stream& stream = {}) const {
    return cast<T>(Storage::get(index, stream));
  }

  using Storage::view;
  TypedStorage view(std::size_t offset, std::size_t size) const {
    return TypedStorage(Storage::view(offset, size));
  }

  TypedStorage clone(const Stream& stream = {}) const {
    return TypedStorage(Storage::clone(stream));
  }

  using Storage::to;
  TypedStorage to(Device device, const Stream& stream = {}) const {
    return TypedStorage(Storage::to(device, stream));
  }
};

}  // namespace tonnage
