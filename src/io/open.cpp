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

fs::path absolute_path(const fs::path& path) {
  std::error_code ignored;  // Opening the path names the cause.
  return fs::absolute(path, ignored);
}

Contents open_file(const fs::path& path) {
  Contents contents;
  const cpu::File& file = contents.files.emplace_back(path);
  contents.name = file.name();
  const bool is_npy = path.extension() == ".npy" || first_bytes(file).starts_with(npy_magic);
  contents.add(is_npy ? read_npy(file, path.stem()) : read_safetensors(file));
  return contents;
}

/// Tensors that a shard holds and the index doesn't list are part of the checkpoint too.
Contents open_shards(const cpu::File& index_file, const fs::path& path) {
  ShardIndex index = read_index(index_file);
  Contents contents;
  contents.name = index_file.name();
  contents.index = absolute_path(path);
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
  return contents;
}

/// Starts again if a save replaces the index meanwhile, and so removes its shards.
Contents open_current(const fs::path& given) {
  for (int tries_left = 8;; --tries_left) {
    const fs::path path = locate(given);
    if (path.extension() != ".json") {
      return open_file(path);
    }
    const cpu::File index(path);
    const auto is_last_try = [&] { return tries_left == 0 || !index.is_removed(); };
    try {
      if (Contents contents = open_shards(index, path); is_last_try()) {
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
  cpu::checked_name(path);
  Contents contents = open_current(path);
  contents.opened_as = absolute_path(path);
  return contents;
}

}  // namespace tonnage::io
