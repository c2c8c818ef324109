// Takes the place of this folder's other files in a build without the CUDA toolkit.
#include <tonnage/error.hpp>

#include "core/backend.hpp"
#include "core/profiled.hpp"

namespace tonnage::detail {

Backend& backend() {
  throw DeviceError(
      "cuda: this build of Tonnage has no CUDA support; install the CUDA toolkit and build again");
}

Profiled::Profiled(const char* /*name*/, std::size_t /*bytes*/) noexcept {}
Profiled::~Profiled() = default;

}  // namespace tonnage::detail
