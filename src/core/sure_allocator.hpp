// Memory for the steps that must not fail half way: releases, and a pool's books.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <new>
#include <vector>

namespace tonnage::detail {

/// A small reserve in the library's own image, untouched until the heap runs out.
void* take_spare(std::size_t bytes, std::size_t alignment);
/// False for memory that came from elsewhere.
bool return_spare(void* data, std::size_t bytes, std::size_t alignment) noexcept;

/// Takes from the heap, or else from the reserve. It throws only once both are spent.
template <class T>
struct SureAllocator {
  using value_type = T;  // NOLINT(readability-identifier-naming)

  SureAllocator() = default;
  template <class Other>
  SureAllocator(const SureAllocator<Other>& /*other*/) {}  // NOLINT(google-explicit-constructor)

  T* allocate(std::size_t count) {
    try {
      return std::allocator<T>().allocate(count);
    } catch (const std::bad_alloc&) {
      return static_cast<T*>(take_spare(count * sizeof(T), alignof(T)));
    }
  }

  void deallocate(T* data, std::size_t count) noexcept {
    if (!return_spare(data, count * sizeof(T), alignof(T))) {
      std::allocator<T>().deallocate(data, count);
    }
  }

  friend bool operator==(const SureAllocator&, const SureAllocator&) = default;
};

template <class T>
using SureVector = std::vector<T, SureAllocator<T>>;

template <class Key, class Value>
using SureMap = std::map<Key, Value, std::less<>, SureAllocator<std::pair<const Key, Value>>>;

}  // namespace tonnage::detail
