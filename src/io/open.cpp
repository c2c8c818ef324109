#include "io/open.hpp"

#include <fmt/format.h>

#include "core/text.hpp"
#include "io/formats.hpp"
#include "io/locate.hpp"
#include "io/npy.hpp"
#include "io/safetensors.hpp"
#include "io/shard_index.hpp"

namespace tonnage::io {
namespace {

namespace fs = std::filesystem;

void add_file(Contents& contents, const fs::path& path) {
  const cpu::File& file = contents.files.emplace_back(path);
  contents.name = file.name();
  const bool is_npy = path.extension() == ".npy" || first_bytes(file).starts_with(npy_magic);
  contents.add(is_npy ? read_npy(file, path.stem()) : read_safetensors(file));
}

/// Tensors that a shard holds and the index doesn't list are part of the checkpoint too.
void add_shards(Contents& contents, const cpu::File& index_file, const fs::path& path) {
  ShardIndex index = read_index(index_file);
  contents.name = index_file.name();
  for (const auto& [shard, names] : index.shards) {
    try {
      contents.files.emplace_back(path.parent_path() / shard);
    } catch (const SystemError& error) {
      throw SystemError(
          fmt::format("{}: can't open its shard {}", contents.name, detail::quote(shard)),
          error.code().value());
    }
    const std::size_t first = contents.tensors.size();
    contents.add(read_safetensors(contents.files.back()));
    for (const std::string& name : names) {
      if (const auto found = contents.numbers.find(name);
          found == contents.numbers.end() || found->second < first) {
        throw FormatError(fmt::format("{}: tensor {} is listed in the shard {}, which lacks it",
                                      contents.name, detail::quote(name), detail::quote(shard)));
      }
    }
  }
  contents.metadata.merge(index.metadata);
}

/// Starts again if a save may have replaced the checkpoint meanwhile, and removed its files.
Contents open_current(const fs::path& given) {
  for (int tries_left = 8;; --tries_left) {
    Contents contents;
    std::optional<cpu::File> index;
    const auto is_last_try = [&] {
      return tries_left == 0 || (index ? !index->is_removed() : !contents.files.empty());
    };
    try {
      const fs::path path = locate(given);
      contents.location = {given, path};
      path.extension() == ".json" ? add_shards(contents, index.emplace(path), path)
                                  : add_file(contents, path);
      if (is_last_try()) {
        return contents;
      }
    } catch (const Error&) {
      if (is_last_try()) {
        throw;
      }
    }
  }
}

}  // namespace

Contents open_checkpoint(const fs::path& path) {
  const std::string name = cpu::checked_name(path);
  try {
    return open_current(path);
  } catch (const std::bad_alloc&) {
    throw OutOfMemoryError(name + ": the host has too little memory for its header");
  }
}

}  // namespace tonnage::io
