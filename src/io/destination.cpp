#include "io/destination.hpp"

#include <unistd.h>

#include <algorithm>

#include "core/cleanup.hpp"
#include "io/formats.hpp"
#include "io/shard_index.hpp"

namespace tonnage::io {

namespace fs = std::filesystem;

Destination::MadeFolder::MadeFolder(const Target& target) {
  fs::path path = target.folder;
  std::error_code error;
  if (target.makes_folder && fs::create_directory(path, error)) {
    path_ = std::move(path);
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
  const std::vector<std::string> old = indexed_shards();
  old_data_ = old.empty() || folder_.has(target.entry) ? target.entry : old.front();
}

cpu::NewFile& Destination::create(std::uint64_t size) {
  return files_.emplace_back(folder_, target_.entry, old_data_, size);
}

std::vector<fs::path> Destination::commit(cpu::NewFile& file) {
  const std::vector<std::string> old =
      target_.keeps_index ? std::vector<std::string>() : indexed_shards();
  // An index that lists this very file is the user's own, and still right.
  const bool drops_index = !old.empty() && std::count(old.begin(), old.end(), target_.entry) == 0;
  const std::vector<std::string> obsolete = own_shards(old);
  std::vector<fs::path> paths{target_.folder / target_.entry};
  file.publish(target_.entry);
  folder_.sync();
  if (drops_index) {
    folder_.remove(index_);
    folder_.sync();
    remove_shards(obsolete);
  }
  return paths;
}

std::vector<fs::path> Destination::commit(std::vector<Shard> shards, std::size_t total_bytes) {
  const std::vector<std::string> old = indexed_shards();
  const std::vector<std::string> names = unused_names(shards.size(), old);
  const std::vector<std::string> obsolete = own_shards(old);
  Shards listed;
  std::vector<fs::path> paths;
  for (std::size_t at = 0; at < shards.size(); ++at) {
    listed[names[at]] = std::move(shards[at].tensors);
    paths.push_back(target_.folder / names[at]);
  }
  paths.push_back(target_.folder / index_);
  const std::string text =
      naming<ValueError>(folder_.name_of(index_), [&] { return index_text(listed, total_bytes); });
  cpu::NewFile index(folder_, index_, folder_.has(index_) ? index_ : old_data_, text.size());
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
  remove_shards(obsolete);
  return paths;
}

std::vector<std::string> Destination::indexed_shards() const {
  return shards_in_index(target_.folder / index_);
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

/// A file with another kind of name may serve other checkpoints too.
std::vector<std::string> Destination::own_shards(std::vector<std::string> entries) const {
  std::erase_if(entries,
                [&](const std::string& entry) { return !is_shard_of(target_.entry, entry); });
  return entries;
}

/// One that can't be removed stays, as no index lists it now.
void Destination::remove_shards(const std::vector<std::string>& entries) const {
  for (const std::string& entry : entries) {
    detail::attempt([&] { folder_.remove(entry); });
  }
}

}  // namespace tonnage::io
