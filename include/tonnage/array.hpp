#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <tonnage/encoding.hpp>
#include <tonnage/export.hpp>
#include <tonnage/layout.hpp>
#include <tonnage/storage.hpp>

namespace tonnage {

/// An encoding that isn't plain, by its name, and the shape of a tensor's numbers.
struct Opaque {
  /// As safetensors names it: F4, F6_E2M3, F6_E3M2, F8_E8M0, F8_E4M3FNUZ or F8_E5M2FNUZ. Or one
  /// of GGUF's encodings, such as q4_k.
  std::string dtype;
  Shape shape;

  friend bool operator==(const Opaque&, const Opaque&) = default;
};

/// A view of a whole Storage, with a contiguous, row-major shape.
class TONNAGE_API Array {
 public:
  /// The elements are not initialised.
  Array(const Shape& shape, DType dtype, Device device = Device::cpu(), const Stream& stream = {});
  /// Shares the elements. Throws ValueError unless the shape has exactly as many.
  Array(const Storage& storage, Shape shape);
  /// Shares the bytes, which hold numbers of that shape in that encoding. The array has the
  /// encoding's `dtype` and `shape_in_memory`. Throws ValueError unless the bytes match those.
  Array(const Storage& bytes, const Shape& numbers, const Encoding& encoding);
  /// The same for an encoding that is given by its name, and isn't plain.
  static Array from_bytes(const Storage& bytes, const Opaque& opaque) {
    return {bytes, opaque.shape, Encoding::carried(opaque.dtype)};
  }

  const Storage& storage() const& noexcept { return storage_; }
  /// The shape of the elements in memory.
  const Shape& shape() const& noexcept { return description().shape; }
  const Encoding& encoding() const noexcept { return *description().encoding; }
  /// The same as `shape()` if the encoding is plain.
  Shape shape_of_numbers() const { return opaque() ? opaque()->shape : shape(); }
  /// The encoding's name and the shape of the numbers, or nothing if the encoding is plain.
  const std::optional<Opaque>& opaque() const& noexcept { return description().opaque; }
  // A temporary gives copies, which outlive it.
  Storage storage() const&& { return storage_; }
  Shape shape() const&& { return description().shape; }
  std::optional<Opaque> opaque() const&& { return description().opaque; }
  /// An Array serves wherever a Storage does.
  // NOLINTNEXTLINE(google-explicit-constructor)
  operator const Storage&() const noexcept { return storage_; }
  std::size_t size() const noexcept { return storage_.size(); }
  std::size_t nbytes() const noexcept { return storage_.nbytes(); }
  DType dtype() const noexcept { return storage_.dtype(); }
  Device device() const noexcept { return storage_.device(); }
  void* data() const noexcept { return storage_.data(); }

  Array clone(const Stream& stream = {}) const {
    return {storage_.clone(stream), shape_of_numbers(), encoding()};
  }
  /// As `Storage::to`: the result shares the elements if nothing has to change. Throws TypeError
  /// if an encoding that isn't plain would be converted.
  Array to(Device device, DType dtype, const Stream& stream = {}) const;
  Array to(Device device, const Stream& stream = {}) const { return to(device, dtype(), stream); }
  Array to(DType dtype, const Stream& stream = {}) const { return to(device(), dtype, stream); }

 private:
  struct Description {
    const Encoding* encoding;
    Shape shape{};
    std::optional<Opaque> opaque{};
  };

  /// Throws ValueError unless the shape has as many elements as the storage.
  void describe(Description described);
  const Description& description() const noexcept;

  Storage storage_;
  /// Shared, so that copying a handle allocates nothing. Null in an Array that was moved from.
  std::shared_ptr<const Description> description_;
};

/// The numbers of an array that has one of GGUF's encodings: what ggml computes in float32, rounded
/// once to a float `dtype`. Only the stored bytes cross a link. Throws TypeError for an encoding
/// that Tonnage can't decode.
TONNAGE_API Array dequantize(const Array& array, Device device, DType dtype = DType::float32,
                             const Stream& stream = {});

}  // namespace tonnage
