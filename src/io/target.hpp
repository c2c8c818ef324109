// What a save's path asks for.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <tonnage/checkpoint.hpp>
#include <vector>

#include "io/locate.hpp"

namespace tonnage::io {

struct Target {
  std::filesystem::path folder;
  /// Of the single file, or of the index without its suffix.
  std::string entry;
  std::optional<std::size_t> shard_bytes{};
  /// Whether the folder is to be made, if it is missing.
  bool makes_folder = false;
  /// Set where shards are joined into a file beside them, which leaves them be.
  bool keeps_index = false;
  bool replaces_source = false;

  bool is_npy() const { return entry.ends_with(".npy"); }
};

/// `source` is the checkpoint that is being saved, or null. Throws ValueError.
Target choose_target(const std::filesystem::path& path, const SaveOptions& options,
                     const Location* source);

/// In order. None where there is no index, or a malformed one, which a save may replace.
std::vector<std::string> shards_in_index(const std::filesystem::path& index);

}  // namespace tonnage::io
