#pragma once

#include <cstddef>
#include <tonnage/export.hpp>
#include <tonnage/storage.hpp>
#include <vector>

namespace tonnage {

/// Lengths of the axes, slowest first. An empty shape is one element.
using Shape = std::vector<std::size_t>;

/// A view of a whole Storage, with a contiguous, row-major shape.
class TONNAGE_API Array {
 public:
  /// The elements are not initialised.
  Array(const Shape& shape, DType dtype, Device device = Device::cpu(), const Stream& stream = {});
  /// Shares the elements. Throws ValueError unless the shape has exactly as many.
  Array(const Storage& storage, Shape shape);

  const Storage& storage() const& noexcept { return storage_; }
  const Shape& shape() const& noexcept { return shape_; }
  // A temporary gives copies, which outlive it.
  Storage storage() const&& { return storage_; }
  Shape shape() const&& { return shape_; }
  /// So that `copy` takes an Array.
  // NOLINTNEXTLINE(google-explicit-constructor)
  operator const Storage&() const noexcept { return storage_; }
  std::size_t size() const noexcept { return storage_.size(); }
  std::size_t nbytes() const noexcept { return storage_.nbytes(); }
  DType dtype() const noexcept { return storage_.dtype(); }
  Device device() const noexcept { return storage_.device(); }
  void* data() const noexcept { return storage_.data(); }

  Array clone(const Stream& stream = {}) const { return {storage_.clone(stream), shape_}; }
  /// As `Storage::to`: the result shares the elements if nothing has to change.
  Array to(Device device, DType dtype, const Stream& stream = {}) const {
    return {storage_.to(device, dtype, stream), shape_};
  }
  Array to(Device device, const Stream& stream = {}) const { return to(device, dtype(), stream); }
  Array to(DType dtype, const Stream& stream = {}) const { return to(device(), dtype, stream); }

 private:
  Storage storage_;
  Shape shape_;
};

}  // namespace tonnage
