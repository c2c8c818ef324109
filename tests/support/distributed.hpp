// The files of torch.distributed.checkpoint, in the opcodes that pickletools documents.
#pragma once

#include <fmt/format.h>

#include <map>
#include <string>
#include <tonnage/layout.hpp>
#include <vector>

#include "support/zip.hpp"

namespace tonnage::test {

struct SavedShard {
  Shape corner;
  Shape shape;
  /// Whether its first axis is the fastest in its storage.
  bool is_transposed = false;
};

/// A tensor of float32. Each element's value is its position in row-major order.
struct ShardedTensor {
  std::string name;
  Shape shape;
  std::vector<SavedShard> shards;
};

namespace pickled {

inline std::string text(const std::string& value) {
  return 'X' + fields_of(static_cast<std::uint32_t>(value.size())) + value;
}

inline std::string number(std::size_t value) {
  return 'J' + fields_of(static_cast<std::uint32_t>(value));
}

inline std::string tuple(const Shape& values) {
  std::string items;
  for (const std::size_t value : values) {
    items += number(value);
  }
  return '(' + items + 't';
}

inline std::string size(const Shape& values) { return "ctorch\nSize\n" + tuple(values) + "\x85R"; }

inline std::string object(const std::string& name,
                          const std::map<std::string, std::string>& attributes) {
  std::string result = fmt::format("ctorch.distributed.checkpoint.{}\n{})\x81}}(",
                                   name[0] == '_' ? "filesystem" : "metadata", name + '\n');
  for (const auto& [key, value] : attributes) {
    result += text(key) + value;
  }
  return result + "ub";
}

}  // namespace pickled

/// What torch.save makes of one shard.
inline std::string archive_of_shard(const Shape& whole, const SavedShard& shard) {
  const std::size_t rank = whole.size();
  Shape strides(rank);
  std::size_t count = 1;
  for (std::size_t step = 0; step < rank; ++step) {
    const std::size_t axis = shard.is_transposed ? step : rank - 1 - step;
    strides[axis] = count;
    count *= shard.shape[axis];
  }
  std::string data;
  for (std::size_t at = 0; at < count; ++at) {
    std::size_t position = 0;
    for (std::size_t axis = 0; axis < rank; ++axis) {
      position =
          position * whole[axis] + shard.corner[axis] + at / strides[axis] % shard.shape[axis];
    }
    data += fields_of(static_cast<float>(position));
  }
  const std::string storage = '(' + pickled::text("storage") + "ctorch\nFloatStorage\n" +
                              pickled::text("0") + pickled::text("cpu") + pickled::number(count);
  return zip_of({{"archive/data.pkl", "\x80\2ctorch._utils\n_rebuild_tensor_v2\n(" + storage +
                                          "tQ" + pickled::number(0) + pickled::tuple(shard.shape) +
                                          pickled::tuple(strides) + "\x89}tR."},
                 {"archive/data/0", data}},
                false);
}

/// A folder's files by their names. The ranks take turns to write each tensor's shards.
inline std::map<std::string, std::string> distributed_files(
    const std::vector<ShardedTensor>& tensors, std::size_t ranks = 3) {
  using namespace pickled;
  std::map<std::string, std::string> files;
  std::string values;
  std::string places;
  for (const auto& [name, shape, shards] : tensors) {
    std::string chunks;
    for (std::size_t at = 0; at < shards.size(); ++at) {
      const std::string corner = size(shards[at].corner);
      const std::string path = fmt::format("__{}_0.distcp", at % ranks);
      const std::string archive = archive_of_shard(shape, shards[at]);
      chunks +=
          object("ChunkStorageMetadata", {{"offsets", corner}, {"sizes", size(shards[at].shape)}});
      places += object("MetadataIndex", {{"fqn", text(name)}, {"offset", corner}});
      places += object("_StorageInfo", {{"relative_path", text(path)},
                                        {"offset", number(files[path].size())},
                                        {"length", number(archive.size())}});
      files[path] += archive;
    }
    values += text(name);
    values += object("TensorStorageMetadata",
                     {{"properties", object("TensorProperties", {{"dtype", "ctorch\nfloat32\n"}})},
                      {"size", size(shape)},
                      {"chunks", "](" + chunks + 'e'}});
  }
  files[".metadata"] = "\x80\2" +
                       object("Metadata", {{"state_dict_metadata", "}(" + values + 'u'},
                                           {"storage_data", "}(" + places + 'u'},
                                           {"version", text("1.0.0")}}) +
                       '.';
  return files;
}

/// A matrix in four uneven shards, of which one is transposed.
inline ShardedTensor quartered(const std::string& name, std::size_t rows, std::size_t columns) {
  const std::size_t top = rows / 3;
  const std::size_t left = columns - columns / 3;
  return {name,
          {rows, columns},
          {{{0, 0}, {top, left}},
           {{top, left}, {rows - top, columns - left}},
           {{top, 0}, {rows - top, left}, true},
           {{0, left}, {top, columns - left}}}};
}

/// Their index has under 4 KiB.
inline std::vector<ShardedTensor> small_sharded_tensors() {
  return {quartered("w", 3, 6), {"step", {}, {{}}}};
}

}  // namespace tonnage::test
