// Host memory straight from the system.
#pragma once

#include <cstddef>

#include "core/sizes.hpp"

namespace tonnage::cpu {

inline constexpr std::size_t huge_page_bytes = 2 * detail::mib;

/// Fresh pages, huge ones where the size and the system allow. Throws OutOfMemoryError.
std::byte* map_pages(std::size_t bytes);

void unmap_pages(void* data, std::size_t bytes) noexcept;

}  // namespace tonnage::cpu
