// Getting bytes into and out of storages, and checking copies between them.
#pragma once

#include <gmock/gmock.h>

#include <ostream>
#include <string>
#include <tonnage/tonnage.hpp>
#include <vector>

#include "support/cases.hpp"

namespace tonnage {

inline std::ostream& operator<<(std::ostream& out, Device device) { return out << device.name(); }
inline std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name(dtype); }

namespace test {

Storage storage_of(const Bytes& bytes, DType dtype, Device device);
Bytes bytes_of(const Storage& storage);

template <class T>
std::vector<T> values_of(const Storage& storage) {
  std::vector<T> values(storage.size());
  copy(Span(values.data(), values.size()), storage);
  return values;
}

/// Whether every element has the bits of `value`, converted to the storage's dtype.
testing::AssertionResult holds_only(const Storage& storage, const Scalar& value);

/// Elements that lie `offset` real parts into a block, between bytes that must not change.
class Fenced {
 public:
  Fenced(std::size_t size, DType dtype, Device device, std::size_t offset);

  const Storage& inside() const { return inside_; }
  testing::AssertionResult intact() const;

 private:
  std::size_t before_;
  Storage whole_;
  Storage inside_;
};

struct Place {
  Device device;
  std::size_t offset = 0;  // In real parts, so that a complex number can be half aligned.
};

/// Copies the cases' input from one place to another, and checks the result and its fences.
testing::AssertionResult converts(const Cases& cases, Place dst, Place src,
                                  const Stream& stream = {});

/// Matches a function that throws an `E` with `text` in its message.
template <class E>
auto fails_with(const std::string& text) {
  return testing::ThrowsMessage<E>(testing::HasSubstr(text));
}

}  // namespace test
}  // namespace tonnage
