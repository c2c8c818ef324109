#pragma once

#include <cstddef>
#include <tonnage/interop/cleanup.hpp>

namespace tonnage::detail {

/// Shows its scope in a profiler, with a number of bytes. It starts no driver. The linker chooses
/// the definition, as it does `backend`'s.
class Profiled : Immovable {
 public:
  Profiled(const char* name, std::size_t bytes) noexcept;
  ~Profiled();  // NOLINT(*-trivially-destructible): not in every build.
};

}  // namespace tonnage::detail
