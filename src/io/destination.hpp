// Where a save goes, and how its files take the old checkpoint's place.
#pragma once

#include <deque>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "cpu/new_file.hpp"
#include "io/target.hpp"

namespace tonnage::io {

struct Shard {
  cpu::NewFile* file;
  std::vector<std::string> tensors;
};

/// A folder that it made goes again, unless something was committed.
class Destination {
 public:
  explicit Destination(const Target& target);

  /// A file for data, with the old data's permissions, that lives as long as this.
  cpu::NewFile& create(std::uint64_t size);
  /// Takes turns with other saves to the folder, and calls `waiting` while it can't.
  void lock(const std::function<void()>& waiting) const { folder_.lock(waiting); }

  // Both need the lock, take files that are on the disk, and return their paths. At each step, the
  // target opens as either the old checkpoint or the new.
  std::vector<std::filesystem::path> commit(cpu::NewFile& file);
  std::vector<std::filesystem::path> commit(std::vector<Shard> shards, std::size_t total_bytes);

 private:
  class MadeFolder {
   public:
    explicit MadeFolder(const Target& target);
    MadeFolder(const MadeFolder&) = delete;
    MadeFolder& operator=(const MadeFolder&) = delete;
    ~MadeFolder();

    void sync() const;

   private:
    std::filesystem::path path_;  // Empty if it made none.
  };

  std::vector<std::string> indexed_shards() const;
  std::vector<std::string> unused_names(std::size_t count,
                                        const std::vector<std::string>& indexed) const;
  std::vector<std::string> own_shards(std::vector<std::string> entries) const;
  void remove_shards(const std::vector<std::string>& entries) const;

  Target target_;
  std::string index_;
  MadeFolder made_;
  cpu::Folder folder_;
  std::string old_data_;  // The old single file, or an old shard.
  std::deque<cpu::NewFile> files_;
};

}  // namespace tonnage::io
