#pragma once

#include "io/folder_writer.hpp"

namespace tonnage::io {

/// An empty path is the current folder.
std::unique_ptr<FolderWriter> local_writer(const std::filesystem::path& folder,
                                           MissingFolder missing);

}  // namespace tonnage::io
