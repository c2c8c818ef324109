#include "io/destination.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "core/cleanup.hpp"
#include "io/formats.hpp"
#include "io/shard_index.hpp"

namespace tonnage::io {
namespace {

namespace fs = std::filesystem;

/// For an index that is named with no size of shard.
constexpr std::size_t default_shard_bytes = 5'000'000'000;

bool is_same(const fs::path& a, const fs::path& b) {
  std::error_code ignored;
  return fs::equivalent(a, b, ignored) || a == fs::absolute(b, ignored);
}

/// A rename would replace the device itself, or a link such as /dev/stdout.
void refuse_special(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) {
    throw SystemError(cpu::checked_name(path), EISDIR);
  }
  if (fs::is_other(path, ignored) ||
      fs::read_symlink(path, ignored).native().starts_with("/proc/")) {
    throw ValueError(fmt::format("{}: is a pipe or a device; a save needs a file's name",
                                 cpu::checked_name(path)));
  }
}

}  // namespace

Target choose_target(const fs::path& path, std::optional<std::size_t> shard_bytes,
                     const Contents* source) {
  const std::string name = cpu::checked_name(path);
  const auto refuse = [&](std::string_view cause) {
    throw ValueError(fmt::format("{}: {}", name, cause));
  };
  if (path.empty()) {
    throw ValueError("the path to save to is empty");
  }
  if (shard_bytes == 0) {
    refuse("a shard can't be 0 bytes");
  }
  Target target{path.parent_path(), path.filename(), path.extension() == ".npy", shard_bytes};
  std::error_code ignored;
  if (fs::is_directory(path, ignored) || target.entry.empty()) {
    target = {path, std::string(usual_name), false, shard_bytes, true};
  } else if (target.entry.ends_with(index_suffix) && target.entry != index_suffix) {
    target.entry.resize(target.entry.size() - index_suffix.size());
    target.shard_bytes = shard_bytes.value_or(default_shard_bytes);
  } else if (shard_bytes && target.is_npy) {
    refuse("a .npy file has no shards");
  } else if (shard_bytes && !target.entry.ends_with(safetensors_suffix) && !is_foreign_name(path) &&
             !fs::exists(path, ignored)) {
    target = {path, std::string(usual_name), false, shard_bytes, true};
  }
  if (is_foreign_name(target.entry) || target.entry.ends_with(".json")) {
    refuse("that name stands for another format; end it in .safetensors or .npy");
  }
  const fs::path file = target.folder / target.entry;
  const fs::path index = fs::path(file).concat(index_suffix);
  refuse_special(file);
  if (target.shard_bytes) {
    refuse_special(index);
  }
  target.keeps_index =
      source != nullptr && is_same(source->index, index) && !is_same(source->opened_as, path);
  return target;
}

Destination::MadeFolder::MadeFolder(const Target& target) {
  std::error_code error;
  if (target.makes_folder && fs::create_directory(target.folder, error)) {
    path_ = target.folder;
  } else if (error) {
    throw SystemError(cpu::checked_name(target.folder), error.value());
  }
}

// This fails, as it should, once there are files in it.
Destination::MadeFolder::~MadeFolder() { static_cast<void>(rmdir(path_.c_str())); }

void Destination::MadeFolder::sync() const {
  if (!path_.empty()) {
    cpu::Folder(path_ / "..").sync();
  }
}

Destination::Destination(const Target& target)
    : target_(target),
      index_(target.entry + std::string(index_suffix)),
      made_(target),
      folder_(target.folder) {
  made_.sync();
  // A name that is too long fails here, before the work.
  folder_.has(target.shard_bytes ? shard_name(target.entry, 1, 1, 1) : target.entry);
  std::error_code ignored;
  const bool by_index = !folder_.has(target.entry) &&
                        (target.shard_bytes || fs::exists(target.folder / index_, ignored));
  replaced_ = by_index ? index_ : target.entry;
}

std::vector<fs::path> Destination::commit(cpu::NewFile& file) {
  folder_.lock();
  const std::vector<std::string> old =
      target_.keeps_index ? std::vector<std::string>() : indexed_shards();
  file.publish(target_.entry);
  folder_.sync();
  // An index that lists this very file is the user's own, and still right.
  if (!old.empty() && std::count(old.begin(), old.end(), target_.entry) == 0) {
    folder_.remove(index_);
    folder_.sync();
    remove_shards(old);
  }
  return {target_.folder / target_.entry};
}

std::vector<fs::path> Destination::commit(std::vector<Shard> shards, std::size_t total_bytes) {
  folder_.lock();
  const std::vector<std::string> old = indexed_shards();
  const std::vector<std::string> names = unused_names(shards.size(), old);
  Shards listed;
  std::vector<fs::path> paths;
  for (std::size_t at = 0; at < shards.size(); ++at) {
    listed[names[at]] = std::move(shards[at].tensors);
    paths.push_back(target_.folder / names[at]);
  }
  paths.push_back(target_.folder / index_);
  const std::string text =
      naming<ValueError>(folder_.name_of(index_), [&] { return index_text(listed, total_bytes); });
  cpu::NewFile index(folder_, replaced_, text.size());
  index.write(0, text);
  index.sync();
  try {
    for (std::size_t at = 0; at < shards.size(); ++at) {
      shards[at].file->publish(names[at]);
    }
    folder_.sync();
    index.publish(index_);
  } catch (...) {
    remove_shards(names);
    throw;
  }
  folder_.sync();
  folder_.remove(target_.entry);  // A single file would be opened in place of the index.
  folder_.sync();
  remove_shards(old);
  return paths;
}

/// An index that is missing or damaged lists none.
std::vector<std::string> Destination::indexed_shards() const {
  std::vector<std::string> entries;
  detail::attempt([&] {
    const ShardIndex index = read_index(cpu::File(target_.folder / index_));
    for (const auto& [shard, tensors] : index.shards) {
      entries.push_back(shard);
    }
  });
  return entries;
}

std::vector<std::string> Destination::unused_names(std::size_t count,
                                                   const std::vector<std::string>& indexed) const {
  const auto is_used = [&](const std::string& entry) {
    return std::binary_search(indexed.begin(), indexed.end(), entry) || folder_.has(entry);
  };
  std::vector<std::string> names(count);
  for (std::size_t generation = 0;; ++generation) {
    for (std::size_t at = 0; at < count; ++at) {
      names[at] = shard_name(target_.entry, generation, at + 1, count);
    }
    if (std::none_of(names.begin(), names.end(), is_used)) {
      return names;
    }
  }
}

/// A file with another kind of name may serve other checkpoints too, and stays. So does one that
/// can't be removed, as no index lists it now.
void Destination::remove_shards(const std::vector<std::string>& entries) const {
  for (const std::string& entry : entries) {
    if (is_shard_of(target_.entry, entry)) {
      detail::attempt([&] { folder_.remove(entry); });
    }
  }
}

}  // namespace tonnage::io
