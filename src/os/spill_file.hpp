#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "os/file.hpp"

namespace tonnage::os {

/// Copies `size` bytes that must not take memory to a file with no name, in the folder for
/// temporary files. `read` gives them in order, a step at a time. Throws SystemError.
File spill(std::uint64_t size,
           const std::function<void(std::span<std::byte> dst, std::uint64_t offset)>& read);

}  // namespace tonnage::os
