// The file that says which shard holds each tensor.
#pragma once

#include <map>
#include <string>
#include <tonnage/checkpoint.hpp>
#include <vector>

#include "io/source.hpp"

namespace tonnage::formats {

/// The tensors' names, by the path of their shard within the index's folder.
using Shards = std::map<std::string, std::vector<std::string>>;

struct ShardIndex {
  Shards shards;
  /// Without the totals, which a conversion would make wrong.
  Metadata metadata;
};

/// A shard's path in its normal form. Throws FormatError if its text leads out of the index's
/// folder. A shard may still be a link to anywhere, as in a Hugging Face cache.
std::string path_within_folder(const std::string& text);

/// Throws a FormatError that names the file.
ShardIndex read_index(const io::Source& file);

/// Throws ValueError if it is too long.
std::string index_text(const Shards& shards, std::size_t total_bytes);

}  // namespace tonnage::formats
