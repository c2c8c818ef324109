#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <tonnage/allocator.hpp>
#include <tonnage/copy.hpp>
#include <tonnage/error.hpp>
#include <type_traits>
#include <utility>

namespace tonnage {

namespace detail {

/// From `cudaMalloc` if there is no allocator.
TONNAGE_API void* allocate_on_gpu(Allocator* allocator, std::size_t bytes, const Stream& stream);
TONNAGE_API void cuda_free(void* data) noexcept;

}  // namespace detail

/// The sole owner of elements on a GPU, with the interface of CUTLASS's
/// `device_memory::allocation`. Unless it is given an allocator, it uses `cudaMalloc` and
/// `cudaFree` on the current GPU, so pointers pass freely between it and CUDA.
///
/// Its calls without a stream follow the stream that it was made on, and unlike a Storage it
/// remembers no others. `cudaFree` waits for the GPU; with another allocator, end the work on other
/// streams before the memory is freed. After an error it is as it was.
template <class T>
class Allocation {
  static_assert(std::is_trivially_copyable_v<T>, "elements are copied as bytes");

 public:
  struct deleter {  // NOLINT(readability-identifier-naming)
    /// Null stands for `cudaFree`.
    std::shared_ptr<Allocator> allocator{};
    Stream stream{};
    std::size_t bytes = 0;

    void operator()(T* data) const noexcept {
      allocator ? allocator->deallocate(data, bytes, stream) : detail::cuda_free(data);
    }
  };

  std::size_t capacity = 0;
  std::unique_ptr<T, deleter> smart_ptr;

  Allocation() = default;

  /// The elements are not initialised.
  explicit Allocation(std::size_t capacity, std::shared_ptr<Allocator> allocator = nullptr,
                      const Stream& stream = {})
      : capacity(capacity), smart_ptr(nullptr, {std::move(allocator), stream, bytes_in(capacity)}) {
    if (capacity != 0) {
      const auto& given = get_deleter().allocator;
      smart_ptr.reset(static_cast<T*>(detail::allocate_on_gpu(given.get(), bytes(), stream)));
    }
  }

  /// Takes over memory from `cudaMalloc`.
  Allocation(T* data, std::size_t capacity) { reset(data, capacity); }

  /// Copies the elements, to memory from the same allocator.
  Allocation(const Allocation& other)
      : Allocation(other.size(), other.get_deleter().allocator, other.get_deleter().stream) {
    copy_from_device(other.get());
  }

  Allocation(Allocation&& other) noexcept
      : capacity(std::exchange(other.capacity, 0)), smart_ptr(std::move(other.smart_ptr)) {}

  /// With equal sizes the memory stays where it is.
  Allocation& operator=(const Allocation& other) {
    if (size() != other.size()) {
      *this = Allocation(other);
    } else if (this != &other) {
      other.finish_own_stream();
      copy_from_device(other.get());
    }
    return *this;
  }

  Allocation& operator=(Allocation&& other) noexcept {
    capacity = std::exchange(other.capacity, 0);
    smart_ptr = std::move(other.smart_ptr);
    return *this;
  }

  ~Allocation() = default;

  T* get() const noexcept { return smart_ptr.get(); }
  T* operator->() const noexcept { return get(); }
  deleter& get_deleter() noexcept { return smart_ptr.get_deleter(); }
  const deleter& get_deleter() const noexcept { return smart_ptr.get_deleter(); }
  std::size_t size() const noexcept { return smart_ptr ? capacity : 0; }
  std::size_t bytes() const noexcept { return capacity * sizeof(T); }

  /// The caller frees the memory: with `cudaFree`, or with a copy of the deleter.
  T* release() noexcept {
    capacity = 0;
    return smart_ptr.release();
  }

  void reset() noexcept {
    capacity = 0;
    smart_ptr.reset();
  }

  /// New memory from the same allocator. The elements are not kept.
  void reset(std::size_t new_capacity) {
    *this = Allocation(new_capacity, get_deleter().allocator, get_deleter().stream);
  }

  /// Takes over memory from the same allocator.
  void reset(T* data, std::size_t new_capacity) {
    const std::size_t new_bytes = bytes_in(new_capacity);
    if (data == nullptr && new_capacity != 0) {
      throw ValueError("an Allocation of " + std::to_string(new_capacity) +
                       " elements can't have a null pointer");
    }
    if (data != get()) {
      smart_ptr.reset(data);
    }
    get_deleter().bytes = new_bytes;
    capacity = new_capacity;
  }

  /// The elements if `T` has a dtype, so that `copy` converts them, and otherwise their bytes.
  /// Calls on the span know nothing of the stream.
  Span span() const {
    const Device device = smart_ptr ? device_of(get()) : Device::cpu();
    if constexpr (Element<T>) {
      return {get(), size(), device};
    } else {
      return {static_cast<void*>(get()), size() * sizeof(T), DType::uint8, device};
    }
  }

  // These copy the first `count` elements, or all, and are ordered as `copy` is. They throw
  // IndexError beyond the size.

  void copy_from_host(const T* src, std::size_t count, const Stream& stream = {}) const {
    const Span dst = first(count, stream);
    copy(dst, Span(src, dst.size(), DType::uint8, device_of(src)), stream);
  }

  void copy_to_host(T* dst, std::size_t count, const Stream& stream = {}) const {
    const Span src = first(count, stream);
    copy(Span(dst, src.size(), DType::uint8, device_of(dst)), src, stream);
  }

  void copy_from_host(const T* src, const Stream& stream = {}) const {
    copy_from_host(src, size(), stream);
  }
  void copy_to_host(T* dst, const Stream& stream = {}) const { copy_to_host(dst, size(), stream); }

  // A pointer tells its device, so these differ only in name.

  void copy_from_device(const T* src, std::size_t count, const Stream& stream = {}) const {
    copy_from_host(src, count, stream);
  }
  void copy_to_device(T* dst, std::size_t count, const Stream& stream = {}) const {
    copy_to_host(dst, count, stream);
  }
  void copy_from_device(const T* src, const Stream& stream = {}) const {
    copy_from_host(src, stream);
  }
  void copy_to_device(T* dst, const Stream& stream = {}) const { copy_to_host(dst, stream); }

 private:
  static std::size_t bytes_in(std::size_t count) {
    if (count > PTRDIFF_MAX / sizeof(T)) {
      throw ValueError("an Allocation of " + std::to_string(count) +
                       " elements overflows the limit of 2^63 - 1 bytes");
    }
    return count * sizeof(T);
  }

  void finish_own_stream() const {
    if (get_deleter().stream) {
      get_deleter().stream.synchronize();
    }
  }

  /// Ready for a call with `stream`.
  Span first(std::size_t count, const Stream& stream) const {
    if (count > size()) {
      throw IndexError("can't copy " + std::to_string(count) + " elements: the Allocation has " +
                       std::to_string(size()));
    }
    if (!stream) {
      finish_own_stream();
    }
    return {static_cast<void*>(get()), count * sizeof(T), DType::uint8, device_of(get())};
  }
};

}  // namespace tonnage
