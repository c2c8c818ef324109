// The file `.metadata` of torch.distributed.checkpoint: a pickle of dataclasses that says which
// values were saved, how each tensor is cut into shards, and where each shard is stored.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tonnage/layout.hpp>
#include <vector>

#include "io/source.hpp"

namespace tonnage::formats {

/// A range of a data file, which holds what torch.save makes of one shard or one other value.
struct Chunk {
  /// The indices in the tensor of the shard's first element.
  Shape corner{};
  Shape shape{};
  /// The file's place in the index's list.
  std::size_t file = 0;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  /// The first extension that the bytes went through, such as "stream.zstd/1". Usually empty.
  std::string extension{};
};

struct SavedValue {
  bool is_tensor() const { return !dtype.empty(); }

  /// The keys that lead to the value, joined with dots.
  std::string name;
  /// A tensor's dtype, such as "torch.float32". Empty for any other value, which has one chunk.
  std::string dtype{};
  Shape shape{};
  /// A tensor's chunks, without those that have no elements.
  std::vector<Chunk> chunks{};
};

struct DistributedIndex {
  /// Paths within the index's folder.
  std::vector<std::string> files;
  std::vector<SavedValue> values;
};

inline constexpr std::string_view distributed_index_entry = ".metadata";
inline constexpr std::string_view distributed_data_suffix = ".distcp";

bool starts_as_distributed_index(std::string_view start);
/// An index's name ends in ".metadata", as a rank's own does too.
bool is_distributed_index(const io::Source& file);

/// Opens no other file. Throws a FormatError, which needn't name the file.
DistributedIndex read_distributed_index(const io::Source& file);

}  // namespace tonnage::formats
