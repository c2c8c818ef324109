// Where a save goes, and how its files take the old checkpoint's place.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cpu/new_file.hpp"
#include "io/contents.hpp"

namespace tonnage::io {

/// What a save's path and options ask for.
struct Target {
  std::filesystem::path folder;
  /// Of the single file, or of the index without its suffix.
  std::string entry;
  bool is_npy = false;
  std::optional<std::size_t> shard_bytes{};
  /// Whether the folder is to be made, if it is missing.
  bool makes_folder = false;
  /// Set where shards are joined into a file beside them, which leaves them be.
  bool keeps_index = false;
};

/// `source` is the checkpoint that is being saved, or null. Throws ValueError.
Target choose_target(const std::filesystem::path& path, std::optional<std::size_t> shard_bytes,
                     const Contents* source);

struct Shard {
  cpu::NewFile* file;
  std::vector<std::string> tensors;
};

/// A folder that it made goes again, unless something was committed.
class Destination {
 public:
  explicit Destination(const Target& target);

  const cpu::Folder& folder() const { return folder_; }
  /// The entry by which the old checkpoint opens, or else the new one will.
  const std::string& replaced() const { return replaced_; }

  // Both take files that are on the disk, and return their paths. At each step in between, the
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
  void remove_shards(const std::vector<std::string>& entries) const;

  Target target_;
  std::string index_;
  MadeFolder made_;
  cpu::Folder folder_;
  std::string replaced_;
};

}  // namespace tonnage::io
