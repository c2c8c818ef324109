// Who may read a copy of a file.
#pragma once

#include "os/file.hpp"

namespace tonnage::os {

/// Takes from the open file `copy` each permission that `original` doesn't give, and lets its owner
/// read and write it. `name` is for messages. Throws SystemError.
void limit_access(int copy, const File& original, const std::filesystem::path& name);

}  // namespace tonnage::os
