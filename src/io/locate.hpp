// Which file a path stands for.
#pragma once

#include <filesystem>

namespace tonnage::io {

/// Both are absolute.
struct Location {
  std::filesystem::path given;
  std::filesystem::path found;

  Location() = default;
  Location(const std::filesystem::path& path, const std::filesystem::path& located);
};

/// A folder stands for the checkpoint in it, and a missing file for its index, if it has one.
/// Links are not resolved, because shards lie beside the link to their index.
std::filesystem::path locate(const std::filesystem::path& path);

/// Whether it is a model's folder in a Hugging Face cache.
bool is_hub_cache(const std::filesystem::path& path);

}  // namespace tonnage::io
