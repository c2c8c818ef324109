#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <tonnage/dtype.hpp>
#include <tonnage/export.hpp>

namespace tonnage {

/// One value of any dtype, held exactly.
class TONNAGE_API Scalar {
 public:
  template <Element T>
  Scalar(T value) : Scalar(dtype_of<T>, &value) {}  // NOLINT(google-explicit-constructor)

  /// Copies one element from host memory of any alignment.
  Scalar(DType dtype, const void* element) : dtype_(dtype) {
    std::memcpy(bytes_.data(), element, element_size(dtype));
  }

  DType dtype() const noexcept { return dtype_; }
  const void* data() const noexcept { return bytes_.data(); }

  /// Converts by the rules that every copy follows.
  Scalar to(DType dtype) const;

  template <Element T>
  T as() const {
    const Scalar converted = to(dtype_of<T>);
    if constexpr (std::is_same_v<T, bool>) {
      return converted.bytes_[0] != std::byte{0};
    } else {
      T value{};
      std::memcpy(static_cast<void*>(&value), converted.data(), sizeof(T));
      return value;
    }
  }

 private:
  alignas(8) std::array<std::byte, 16> bytes_{};
  DType dtype_;
};

/// Converts one value, as in `cast<BFloat16>(0.1)`.
template <Element To>
To cast(const Scalar& value) {
  return value.as<To>();
}

}  // namespace tonnage
