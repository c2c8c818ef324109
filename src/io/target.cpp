#include "io/target.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cpu/paths.hpp"
#include "io/formats.hpp"
#include "io/shard_index.hpp"

namespace tonnage::io {
namespace {

namespace fs = std::filesystem;
using cpu::is_folder;
using cpu::is_same;

/// For an index that is named with no size of shard.
constexpr std::size_t default_shard_bytes = 5'000'000'000;

[[noreturn]] void refuse(const fs::path& path, std::string_view cause) {
  throw ValueError(fmt::format("{}: {}", cpu::checked_name(path), cause));
}

Target by_name(const fs::path& path, std::optional<std::size_t> shard_bytes) {
  Target target{path.parent_path(), path.filename(), shard_bytes};
  if (target.entry.ends_with(index_suffix) && target.entry != index_suffix) {
    target.entry.resize(target.entry.size() - index_suffix.size());
    target.shard_bytes = shard_bytes.value_or(default_shard_bytes);
    return target;
  }
  const bool names_file = target.is_npy() || target.entry.ends_with(safetensors_suffix) ||
                          is_foreign_name(path) || exists(cpu::status_of(path));
  if (is_folder(path) || target.entry.empty() || (shard_bytes && !names_file)) {
    return {path, std::string(usual_name), shard_bytes, true};
  }
  return target;
}

/// A rename would replace the device itself, or a link such as /dev/stdout.
void refuse_special(const fs::path& path) {
  if (is_folder(path)) {
    throw SystemError(cpu::checked_name(path), EISDIR);
  }
  if (is_other(cpu::status_of(path)) || cpu::link_target(path).native().starts_with("/proc/")) {
    refuse(path, "is a pipe or a device; a save needs a file's name");
  }
}

/// One shard must not take the place of its whole checkpoint, or of another of its shards.
void refuse_losing_shards(const fs::path& source, const fs::path& file, const fs::path& index) {
  const std::vector<std::string> shards = shards_in_index(index);
  const auto is_source = [&](const std::string& shard) {
    return is_same(source, index.parent_path() / shard);
  };
  const bool replaces_whole =
      shards.size() > 1 && std::any_of(shards.begin(), shards.end(), is_source);
  const bool replaces_sibling = is_shard(source.filename()) && is_shard(file.filename()) &&
                                exists(cpu::status_of(file)) && !is_same(source, file) &&
                                is_same(source, file.parent_path() / source.filename());
  if (replaces_whole || replaces_sibling) {
    refuse(file, fmt::format("the source {} is one shard, and this save would destroy others; "
                             "for the whole checkpoint, open its index or its folder",
                             cpu::checked_name(source.filename())));
  }
}

}  // namespace

std::vector<std::string> shards_in_index(const fs::path& index) {
  std::vector<std::string> entries;
  try {
    if (is_regular_file(cpu::status_of(index))) {
      for (const ShardIndex contents = read_index(cpu::File(index));
           const auto& [shard, tensors] : contents.shards) {
        entries.push_back(shard);
      }
    }
  } catch (const FormatError&) {
    return {};
  } catch (const SystemError& error) {
    if (!cpu::leads_nowhere(error.code())) {
      throw;
    }
  }
  return entries;
}

Target choose_target(const fs::path& path, const SaveOptions& options, const Location* source) {
  const std::optional<std::size_t> shard_bytes = options.shard_bytes;
  if (cpu::checked_name(path).empty()) {
    throw ValueError("the path to save to is empty");
  }
  if (is_hub_cache(path)) {
    refuse(path, "this folder is a Hugging Face cache; save to another");
  }
  const bool in_place = source != nullptr && is_same(source->given, path);
  Target target =
      by_name(in_place && is_folder(path) ? path / source->found.filename() : path, shard_bytes);
  if ((is_foreign_name(target.entry) && !options.any_name) || target.entry.ends_with(".json")) {
    refuse(path, "that name stands for another format; end it in .safetensors or .npy");
  }
  const fs::path file = target.folder / target.entry;
  const fs::path index = fs::path(file).concat(index_suffix);
  refuse_special(file);
  if (target.shard_bytes) {
    if (shard_bytes == 0) {
      refuse(path, "a shard can't be 0 bytes");
    }
    if (target.is_npy() || is_shard(target.entry)) {
      refuse(path, "neither a .npy file nor a shard can have shards");
    }
    refuse_special(index);
  }
  if (source != nullptr) {
    refuse_losing_shards(source->found, file, index);
    const bool from_index = is_same(source->found, index);
    target.keeps_index = from_index && !in_place && !target.shard_bytes;
    target.replaces_source = is_same(source->found, file) || (from_index && !target.keeps_index);
  }
  return target;
}

}  // namespace tonnage::io
