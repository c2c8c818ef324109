// What a save's path asks for.
#pragma once

#include <filesystem>
#include <optional>
#include <tonnage/checkpoint.hpp>

#include "checkpoint/contents.hpp"

namespace tonnage::checkpoint {

struct Target {
  /// What the path names. Only a file leaves the rest of the checkpoint of its name alone.
  enum class Form { file, shards, folder };

  std::filesystem::path folder{};
  Name name{};
  Form form = Form::file;
  std::optional<std::size_t> shard_bytes{};
  /// Set where each new shard has the tensors of one of the source's.
  bool keeps_shards = false;
  bool is_npy = false;
  /// Set where the file is the tensors' bytes in their order, and nothing else.
  bool is_raw = false;

  bool has_shards() const { return shard_bytes || keeps_shards; }
};

/// `source` is the checkpoint that is being saved, or null. Throws ValueError for a path that no
/// save may write.
Target choose_target(const std::filesystem::path& path, const SaveOptions& options,
                     const Contents* source);

/// Whether the checkpoint lies in the target's folder.
bool lies_in(const Contents& source, const Target& target);

}  // namespace tonnage::checkpoint
