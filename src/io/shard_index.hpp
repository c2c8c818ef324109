// The file that says which shard holds each tensor, and the names of shards.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <tonnage/checkpoint.hpp>
#include <vector>

#include "cpu/file.hpp"

namespace tonnage::io {

inline constexpr std::string_view safetensors_suffix = ".safetensors";
/// The index of the checkpoint "model.safetensors" is that name, and this.
inline constexpr std::string_view index_suffix = ".index.json";
/// Of the checkpoint that a folder stands for.
inline constexpr std::string_view usual_name = "model.safetensors";

/// The tensors' names, by the path of their shard within the index's folder.
using Shards = std::map<std::string, std::vector<std::string>>;

struct ShardIndex {
  Shards shards;
  /// Without the totals, which a conversion would make wrong.
  Metadata metadata;
};

/// Throws a FormatError that names the file.
ShardIndex read_index(const cpu::File& file);

/// Throws ValueError if it is too long.
std::string index_text(const Shards& shards, std::size_t total_bytes);

/// Such as "model-00001-of-00004.safetensors", or "model.v2-00001-of-…" in the next generation.
std::string shard_name(std::string_view checkpoint, std::size_t generation, std::size_t number,
                       std::size_t count);
/// Whether `shard_name` could give `entry` for this checkpoint.
bool is_shard_of(std::string_view checkpoint, const std::string& entry);
/// The same for any checkpoint.
bool is_shard(const std::string& entry);

}  // namespace tonnage::io
