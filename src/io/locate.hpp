// Which file a path stands for.
#pragma once

#include <filesystem>

namespace tonnage::io {

/// A folder stands for the checkpoint in it, and a missing file for its index, if it has one.
/// Links are not resolved, because shards lie beside the link to their index.
std::filesystem::path locate(const std::filesystem::path& path);

}  // namespace tonnage::io
