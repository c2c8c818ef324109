// Host memory straight from the system.
#pragma once

#include <cstddef>
#include <memory>
#include <tonnage/interop/sizes.hpp>

#include "os/cgroup.hpp"

namespace tonnage::os {

/// MADV_POPULATE_WRITE, from Linux 5.14, which older headers lack.
inline constexpr int populate_write = 23;
/// MADV_COLLAPSE, from Linux 6.1.
inline constexpr int collapse_to_huge = 25;

/// Addresses for huge pages, with no memory behind them. Null if the system has too few.
/// Sizes and addresses here are multiples of `page_bytes`.
std::byte* reserve_pages(std::size_t bytes);

/// Makes reserved pages usable. They take memory when first touched. False if the system refuses.
bool commit_pages(void* data, std::size_t bytes);

/// Gives the memory back, even if it is locked, and keeps the addresses.
void decommit_pages(void* data, std::size_t bytes);

/// If a range has never been written, brings its pages in with one call. Any address will do, and
/// no byte changes.
void prefault(void* data, std::size_t bytes);

/// The memory and swap that the process may use: the machine's, or less under a cgroup's limits.
/// Those are read once, unless they are given.
std::size_t memory_bytes();
std::size_t memory_bytes(const CgroupLimits& limits);

/// Whether the process has a cap on its addresses, against which unused ones count too. After
/// `mlockall(MCL_FUTURE)`, the limit on locked memory is such a cap.
bool addresses_are_limited();

void unmap_pages(void* data, std::size_t bytes) noexcept;

struct UnmapPages {
  void operator()(std::byte* data) const noexcept { unmap_pages(data, bytes); }
  std::size_t bytes = detail::page_bytes;
};

/// Owns a range of addresses: one huge page, unless the deleter is given another size.
using OwnedPages = std::unique_ptr<std::byte, UnmapPages>;

/// One huge page that is ready for use. Throws std::bad_alloc.
OwnedPages new_page();

}  // namespace tonnage::os
