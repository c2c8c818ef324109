#pragma once

#include "io/contents.hpp"

namespace tonnage::io {

/// Opens all the files of the checkpoint at `path`, and checks their headers.
Contents open_checkpoint(const std::filesystem::path& path);

}  // namespace tonnage::io
