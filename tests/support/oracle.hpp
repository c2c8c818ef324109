// The conversion rules, written a second time and in another way than the library's: with long
// double arithmetic, and a search among a small float's values.
#pragma once

#include <cstddef>
#include <tonnage/dtype.hpp>

namespace tonnage::test {

void convert_by_the_rules(std::byte* dst, DType to, const std::byte* src, DType from);

/// Equal bits, or a NaN in the same part of both.
bool same_value(const std::byte* a, const std::byte* b, DType dtype);

/// The bytes in a real number, or in half of a complex one.
std::size_t part_size(DType dtype);

}  // namespace tonnage::test
