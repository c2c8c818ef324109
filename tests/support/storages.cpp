#include "support/storages.hpp"

#include <algorithm>
#include <cstring>

#include "support/oracle.hpp"

namespace tonnage::test {
namespace {

constexpr std::size_t fence_bytes = 256;
constexpr std::uint8_t fence_value = 0xA5;

}  // namespace

Storage storage_of(const Bytes& bytes, DType dtype, Device device) {
  return {Span(bytes.data(), bytes.size() / element_size(dtype), dtype), dtype, device};
}

Bytes bytes_of(const Storage& storage) {
  Bytes bytes(storage.nbytes());
  copy(Span(bytes.data(), storage.size(), storage.dtype()), storage);
  return bytes;
}

testing::AssertionResult holds_only(const Storage& storage, const Scalar& value) {
  const DType dtype = storage.dtype();
  Bytes element(element_size(dtype));
  convert_by_the_rules(element.data(), dtype, static_cast<const std::byte*>(value.data()),
                       value.dtype());
  constexpr std::size_t window = 1 << 22;
  const Cases run = Cases{dtype, dtype, element, element}
                        .resized(std::min<std::size_t>(storage.size(), 4096))
                        .resized(std::min(storage.size(), window));
  for (std::size_t first = 0; first < storage.size(); first += window) {
    first = std::min(first, storage.size() - run.size());
    if (auto result = run.match(bytes_of(storage.view(first, run.size()))); !result) {
      return result << ", counting from " << first;
    }
  }
  return testing::AssertionSuccess();
}

Fenced::Fenced(std::size_t size, DType dtype, Device device, std::size_t offset)
    : before_(fence_bytes + offset * part_size(dtype)),
      whole_(before_ + size * element_size(dtype) + fence_bytes, DType::uint8, device),
      inside_(whole_.view(before_, size * element_size(dtype)).view(dtype)) {
  whole_.fill(fence_value);
}

testing::AssertionResult Fenced::intact() const {
  if (auto result = holds_only(whole_.view(0, before_), fence_value); !result) {
    return result << ", before the start";
  }
  return holds_only(whole_.view(before_ + inside_.nbytes(), fence_bytes), fence_value)
         << ", past the end";
}

testing::AssertionResult converts(const Cases& cases, Place dst, Place src, const Stream& stream) {
  const Fenced input(cases.size(), cases.from, src.device, src.offset);
  const Fenced output(cases.size(), cases.to, dst.device, dst.offset);
  copy(input.inside(), Span(cases.input.data(), cases.size(), cases.from));
  copy(output.inside(), input.inside(), stream);
  testing::AssertionResult result = cases.match(bytes_of(output.inside()));
  if (result) {
    result = output.intact();
  }
  return result << "; from " << src.device << " + " << src.offset << " to " << dst.device << " + "
                << dst.offset;
}

}  // namespace tonnage::test
