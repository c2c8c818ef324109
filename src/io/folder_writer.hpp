// Changes one folder of a store: creates new files, commits them under names, and removes old ones.
//
// A new file normally has no name until its commit, which replaces any old file in one step. A
// folder that can't rename, as on a mounted bucket, **writes in place** instead: a new file has its
// name from the start, and takes its bytes only in order. Either way, a file that is destroyed
// before its commit leaves nothing behind.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "io/sink.hpp"

namespace tonnage::io {

struct NewFile {
  /// What messages call the file, and its name in a folder that writes in place.
  std::string name;
  std::uint64_t size = 0;
  /// The folder's entry whose permissions the file takes, if that exists.
  std::string like{};
  /// If set, nobody can read the new file who can't read this local one.
  std::filesystem::path original{};
  /// Allows a folder that writes in place to empty an old file of that name.
  bool overwrites = false;
};

/// All calls throw SystemError. One thread calls at a time.
class FolderWriter {
 public:
  FolderWriter() = default;
  FolderWriter(const FolderWriter&) = delete;
  FolderWriter& operator=(const FolderWriter&) = delete;
  virtual ~FolderWriter() = default;

  virtual bool writes_in_place() const = 0;
  /// A broken link counts too. A name that the folder can't hold is an error.
  virtual bool has(const std::string& name) const = 0;
  /// The writer must outlive the sink.
  virtual std::unique_ptr<Sink> create(const NewFile& file) = 0;
  /// Gives a finished sink from `create` its name, in place of any file or link that had it.
  virtual void commit(Sink& file, const std::string& name) = 0;
  /// Gives a file's bytes a second name, which is free.
  virtual void copy(const std::string& name, const std::string& second) = 0;
  /// A name that is gone already is no error.
  virtual void remove(const std::string& name) = 0;
  /// Returns when the changes to the names so far would survive a crash.
  virtual void sync() = 0;
  /// Runs `action` while no other save changes the folder. Until then it calls `waiting` often.
  /// A folder that writes in place has no turns.
  virtual void take_turn(const std::function<void()>& waiting,
                         const std::function<void()>& action) = 0;
};

/// Whether a file has this name only during a commit. In a turn, it is what a kill has left.
bool is_unfinished(std::string_view name);

/// Whether `Store::write_to` makes a missing folder. One that it made goes again if left empty.
enum class MissingFolder { refuse, make };

}  // namespace tonnage::io
