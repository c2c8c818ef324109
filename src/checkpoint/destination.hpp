// Puts a save's new files in the old checkpoint's place.
//
// At every step of a commit, the folder opens as the whole old checkpoint or the whole new one,
// because one rename or removal switches from one to the other, and no file changes while the
// current index lists it. So new shards that need the old ones' names take two turns: they get
// spare names and an index of those, then the usual names and an index again.
//
// A bucket can't give a file a second name, so there such shards keep names of their own.
//
// A folder that writes in place can't keep that promise. There the old checkpoint goes first, so
// that a kill never leaves a mixture of the two.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/file_plan.hpp"
#include "checkpoint/replacement.hpp"
#include "io/folder_writer.hpp"

namespace tonnage::checkpoint {

class Destination {
 public:
  /// `plan` is what the save would replace as the folder is now.
  Destination(const Target& target, const Replacement& plan);

  io::FolderWriter& folder() const { return *folder_; }
  /// Comes before `create` in a folder that writes in place. Removes the old checkpoint, and
  /// returns the plan for the commit.
  Replacement make_room(const Replacement& plan);
  /// A file for data, with the old data's permissions, that lives as long as this object.
  io::Sink& create(const std::string& name, std::uint64_t size);

  // Both need all the created files finished, and a plan that was made in the present turn at the
  // folder. `shards` describes those files, in order.
  void commit_file(const Replacement& plan);
  void commit_shards(std::span<const FilePlan> shards, const Replacement& plan);

 private:
  io::Sink& write_index(std::span<const FilePlan> shards, const std::vector<std::string>& names);
  /// Runs steps that each change one name, and may each wait for a server.
  void for_each(std::size_t count, const std::function<void(std::size_t)>& step) const;
  void remove(const std::vector<std::string>& entries,
              const std::vector<std::string>& except = {}) const;

  std::filesystem::path path_;
  Name name_;
  std::unique_ptr<io::FolderWriter> folder_;
  std::string old_data_;  // The old single file, or an old shard.
  bool overwrites_ = false;
  std::vector<std::unique_ptr<io::Sink>> files_;  // The data, and then any indexes.
};

}  // namespace tonnage::checkpoint
