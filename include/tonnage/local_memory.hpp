// Needs no other header of Tonnage, and no library.
#pragma once

#include <cassert>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define TONNAGE_HOST_DEVICE __host__ __device__
#else
#define TONNAGE_HOST_DEVICE
#endif

namespace tonnage {

/// A vector of at most `N` elements that lie within it, for host and device code.
///
/// All `N` exist at all times, so a change of size neither initialises nor destroys any. Indices
/// and sizes are checked with `assert`.
template <class T, std::uint32_t N>
struct LocalMemory {
  // NOLINTBEGIN(readability-identifier-naming)
  using value_type = T;
  using size_type = std::uint32_t;
  using index_type = std::uint32_t;
  using difference_type = std::ptrdiff_t;
  using reference = T&;
  using const_reference = const T&;
  using pointer = T*;
  using const_pointer = const T*;
  using iterator = T*;
  using const_iterator = const T*;
  // As Lift spells them.
  using const_value_type = const T;
  using reference_type = T&;
  using const_reference_type = const T&;
  using pointer_type = T*;
  using const_pointer_type = const T*;
  using iterator_type = T*;
  using const_iterator_type = const T*;
  // NOLINTEND(readability-identifier-naming)

  /// As in a plain array, numbers start without a value.
  TONNAGE_HOST_DEVICE constexpr LocalMemory() : LocalMemory(N) {}

  TONNAGE_HOST_DEVICE constexpr explicit LocalMemory(size_type size) : storage_size(size) {
    assert(size <= N && "the size exceeds the capacity");
    if constexpr (std::is_trivially_default_constructible_v<T> && std::is_move_assignable_v<T>) {
      if (__builtin_is_constant_evaluated()) {  // A constant can't have parts without a value.
        for (T& element : storage) {
          element = T();
        }
      }
    }
  }

  TONNAGE_HOST_DEVICE static constexpr size_type capacity() { return N; }
  TONNAGE_HOST_DEVICE constexpr size_type size() const { return storage_size; }
  TONNAGE_HOST_DEVICE constexpr bool empty() const { return storage_size == 0; }

  TONNAGE_HOST_DEVICE constexpr void resize(size_type size) {
    assert(size <= N && "the size exceeds the capacity");
    storage_size = size;
  }

  TONNAGE_HOST_DEVICE constexpr void clear() { storage_size = 0; }

  TONNAGE_HOST_DEVICE constexpr void push_back(T value) {
    resize(storage_size + 1);
    back() = static_cast<T&&>(value);
  }

  TONNAGE_HOST_DEVICE constexpr void pop_back() {
    assert(!empty() && "it is empty");
    --storage_size;
  }

  TONNAGE_HOST_DEVICE constexpr T& operator[](index_type index) { return storage[checked(index)]; }
  TONNAGE_HOST_DEVICE constexpr const T& operator[](index_type index) const {
    return storage[checked(index)];
  }

  TONNAGE_HOST_DEVICE constexpr T& front() { return (*this)[0]; }
  TONNAGE_HOST_DEVICE constexpr const T& front() const { return (*this)[0]; }
  TONNAGE_HOST_DEVICE constexpr T& back() { return (*this)[storage_size - 1]; }
  TONNAGE_HOST_DEVICE constexpr const T& back() const { return (*this)[storage_size - 1]; }

  TONNAGE_HOST_DEVICE constexpr T* data() { return storage; }
  TONNAGE_HOST_DEVICE constexpr const T* data() const { return storage; }
  TONNAGE_HOST_DEVICE constexpr T* begin() { return storage; }
  TONNAGE_HOST_DEVICE constexpr const T* begin() const { return storage; }
  TONNAGE_HOST_DEVICE constexpr const T* cbegin() const { return storage; }
  TONNAGE_HOST_DEVICE constexpr T* end() { return storage + storage_size; }
  TONNAGE_HOST_DEVICE constexpr const T* end() const { return storage + storage_size; }
  TONNAGE_HOST_DEVICE constexpr const T* cend() const { return end(); }

  // The size comes first, where no unsigned index can reach it. After the elements, nvcc would
  // have to assume that a write may change it, and would keep them all on the stack.
  size_type storage_size;
  T storage[N == 0 ? 1 : N];  // NOLINT(*-c-arrays): std::array doesn't work in device code.

 private:
  TONNAGE_HOST_DEVICE constexpr index_type checked(index_type index) const {
    assert(index < storage_size && "the index is out of range");
    return index;
  }
};

}  // namespace tonnage
