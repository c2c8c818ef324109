// Changes one folder of a store: creates new files, commits them under names, and removes old ones.
//
// A new file normally has no name until its commit, which replaces any old file in one step. Two
// kinds of folder differ, and both take a file's bytes only in order:
//
// - One that can't rename, as on a mounted bucket, **writes in place**: a new file has its name
//   from the start.
// - A bucket **uploads**: the commit replaces the old file in one step, but can only give the name
//   that the file was created with.
//
// In every folder, a file that is destroyed before its commit leaves nothing behind.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <tonnage/error.hpp>

#include "io/sink.hpp"

namespace tonnage::io {

struct NewFile {
  /// What messages call the file, and its name in a folder that can't rename.
  std::string name;
  std::uint64_t size = 0;
  /// The folder's entry whose permissions the file takes, if that exists.
  std::string like{};
  /// If set, nobody can read the new file who can't read this local one.
  std::filesystem::path original{};
  /// Allows a folder that writes in place to empty an old file of that name.
  bool overwrites = false;
};

/// All calls throw SystemError. One thread calls at a time, except that a folder that uploads takes
/// `commit` and `remove` from many.
class FolderWriter : detail::Immovable {
 public:
  virtual ~FolderWriter() = default;

  enum class Way { renames, writes_in_place, uploads };

  virtual Way way() const = 0;
  /// Whether there is a file to take permissions from. A broken link counts too. A name that the
  /// folder can't hold is an error.
  virtual bool has(const std::string& /*name*/) const { return false; }
  /// The writer must outlive the sink.
  virtual std::unique_ptr<Sink> create(const NewFile& file) = 0;
  /// Gives a finished sink from `create` its name, in place of any file or link that had it.
  virtual void commit(Sink& file, const std::string& name) = 0;
  /// Gives a file's bytes a second name, which is free. Only for a folder that renames.
  virtual void copy(const std::string& name, const std::string& /*second*/) {
    throw StateError(name + ": this folder can't copy a file");
  }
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
