#pragma once

#include <tonnage/allocator.hpp>

namespace tonnage::test {

/// Threads allocate, grow, hand over and free blocks of random sizes on every kind of stream.
/// Kernels write a pattern into each block and check it before the free, with no wait by the
/// host, so an overlap or an early reuse spoils one. Errors from the allocator are expected.
void run_model(const std::shared_ptr<Allocator>& allocator, std::uint64_t seed);

}  // namespace tonnage::test
