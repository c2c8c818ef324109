#pragma once

#include <fmt/format.h>

#include <tonnage/allocator.hpp>
#include <tonnage/error.hpp>

#include "core/text.hpp"

namespace tonnage::memory {

/// A caller's allocator may give null where ours would throw OutOfMemoryError. This throws it.
inline void* unless_null(void* data, std::size_t bytes, const Allocator& giver) {
  if (data == nullptr) {
    throw OutOfMemoryError(fmt::format("{}: can't allocate {}: the allocator gave null",
                                       giver.device().name(), detail::format_bytes(bytes)));
  }
  return data;
}

}  // namespace tonnage::memory
