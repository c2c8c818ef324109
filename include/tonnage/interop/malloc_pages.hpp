// Looks after the pages of host arrays that another library takes from malloc.
//
// malloc's small pages are slow to write for the first time, and it keeps much of what is freed.
// All here is advice: a system that lacks or refuses it only loses speed or keeps the memory.
#pragma once

#include <cstddef>
#include <span>
#include <tonnage/export.hpp>
#include <tonnage/span.hpp>

namespace tonnage::detail {

/// Asks for huge pages under new blocks that are about to be written whole. Give it all of a call's
/// blocks at once, so that neighbours share pages. It passes over all but contiguous `cpu` memory.
TONNAGE_API void use_huge_pages(std::span<const Span> blocks);

/// Counts bytes that have gone back to malloc, and now and then makes it return its free pages.
TONNAGE_API void count_freed_bytes(std::size_t bytes) noexcept;

}  // namespace tonnage::detail
