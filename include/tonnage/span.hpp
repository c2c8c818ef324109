#pragma once

#include <cstddef>
#include <tonnage/device.hpp>
#include <tonnage/dtype.hpp>
#include <tonnage/export.hpp>

namespace tonnage {

/// Elements in the caller's own memory, which the caller keeps alive until queued work ends.
/// A span of a const pointer can be read but not written. Its elements are contiguous, or lie in
/// rows with gaps between them, and are counted row by row.
class TONNAGE_API Span {
 public:
  /// Throws ValueError if `data` is null or misaligned for the dtype, or if the size overflows.
  Span(void* data, std::size_t size, DType dtype, Device device = Device::cpu());
  Span(const void* data, std::size_t size, DType dtype, Device device = Device::cpu());

  template <Element T>
  Span(T* data, std::size_t size, Device device = Device::cpu())
      : Span(data, size, dtype_of<T>, device) {}

  /// `rows` rows, of which this span is the first, whose starts are `pitch` bytes apart. Throws
  /// ValueError if they would overlap or be misaligned.
  Span pitched(std::size_t rows, std::size_t pitch) const;

  const void* data() const noexcept { return data_; }
  /// Throws ValueError for a read-only span.
  void* writable_data() const;
  bool is_read_only() const noexcept { return !writable_; }
  /// The elements in all rows.
  std::size_t size() const noexcept { return size_; }
  /// Without the gaps.
  std::size_t nbytes() const noexcept { return size_ * element_size(dtype_); }
  DType dtype() const noexcept { return dtype_; }
  Device device() const noexcept { return device_; }

  /// A contiguous span is one row, however it was made.
  bool is_contiguous() const noexcept { return row_size_ == 0; }
  std::size_t row_size() const noexcept { return is_contiguous() ? size_ : row_size_; }
  std::size_t pitch() const noexcept { return is_contiguous() ? nbytes() : pitch_; }

  /// A range of the elements, which may begin and end within a row.
  /// Throws IndexError if the range is not inside this span.
  Span subspan(std::size_t offset, std::size_t size) const;
  /// The elements from `offset` up to the next gap. Throws IndexError beyond the end.
  Span run(std::size_t offset) const;

 private:
  const void* data_;
  std::size_t size_;
  std::size_t row_size_ = 0;
  std::size_t pitch_ = 0;
  std::size_t skipped_ = 0;  // The elements of the first row that lie before `data_`.
  DType dtype_;
  Device device_;
  bool writable_ = false;
};

}  // namespace tonnage
