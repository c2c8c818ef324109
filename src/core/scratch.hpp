#pragma once

#include <cstddef>
#include <memory>

namespace tonnage::detail {

/// Host bytes for one step of a call.
using Scratch = std::unique_ptr<std::byte[]>;  // NOLINT(*-c-arrays)

/// They are not initialised, and suit any dtype's alignment.
inline Scratch scratch(std::size_t bytes) {
  return std::make_unique_for_overwrite<std::byte[]>(bytes);  // NOLINT(*-c-arrays)
}

}  // namespace tonnage::detail
