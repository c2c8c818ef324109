// A store holds sources under paths. Finding, opening and committing a checkpoint ask only a store,
// so another place to keep models is one more store.
#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <tonnage/remote.hpp>
#include <vector>

#include "io/folder_writer.hpp"
#include "io/source.hpp"

namespace tonnage::io {

/// Calls are safe from any thread. A path that leads nowhere gives "no", and opening it names the
/// cause. Any other failure throws SystemError, because a guess could open the wrong file.
class Store : detail::Immovable {
 public:
  virtual ~Store() = default;

  /// Only a local store has links, devices and permissions.
  virtual bool is_local() const = 0;
  /// Whether the path names anything, even a broken link.
  virtual bool has(const std::filesystem::path& path) const = 0;
  virtual bool is_file(const std::filesystem::path& path) const = 0;
  virtual bool is_folder(const std::filesystem::path& path) const = 0;
  virtual std::set<std::string> list_if(
      const std::filesystem::path& folder,
      const std::function<bool(std::string_view name)>& is_wanted) const = 0;
  /// The names in a folder, without the hidden ones that macOS and git add.
  std::set<std::string> list(const std::filesystem::path& folder) const {
    return list_if(folder, [](std::string_view name) { return !name.starts_with('.'); });
  }
  /// A path that names the same thing from any current folder.
  virtual std::filesystem::path absolute(const std::filesystem::path& path) const = 0;
  /// The same text for all the paths of one file or folder. It may be empty if there is none.
  virtual std::string id_of(const std::filesystem::path& path) const = 0;
  /// How long ago a file was written. 0 if that isn't known.
  virtual std::chrono::seconds age_of(const std::filesystem::path& /*path*/) const { return {}; }
  /// Forgets the answers that the store has kept to save requests.
  virtual void refresh() const {}

  virtual SourcePtr open(const std::filesystem::path& path) const = 0;
  /// Whether the path of a source from this store now names another file, or none.
  virtual bool has_replaced(const Source& opened) const = 0;

  /// Opens a folder for a save, which creates and commits its files through the result.
  virtual std::unique_ptr<FolderWriter> write_to(const std::filesystem::path& folder,
                                                 MissingFolder missing) const = 0;
};

using StorePtr = std::shared_ptr<const Store>;

StorePtr local_store();
/// The id that the local store gives an open file, whose path may name another by now.
std::string local_id(const os::File& file);

struct StoredPath {
  // These ask about an entry of the folder at `path`.
  bool has(const std::filesystem::path& entry) const { return store->has(path / entry); }
  bool has_file(const std::filesystem::path& entry) const { return store->is_file(path / entry); }
  SourcePtr open(const std::filesystem::path& entry) const { return store->open(path / entry); }

  StorePtr store;
  /// What the store calls the caller's path. It has lost the password and the query of a URL.
  std::filesystem::path path;
};

/// Gives the names to try in a folder that can't be listed.
using UsualNames = std::function<std::vector<std::string>()>;

/// The store that a caller's path lies in. Throws ValueError for a URL that leads to none.
StoredPath find_store(const std::filesystem::path& path, const Remote& remote,
                      UsualNames usual = {});
/// The same, but only a store that takes saves.
StoredPath find_store_to_save(const std::filesystem::path& path, const Remote& remote);

}  // namespace tonnage::io
