// A store holds sources under paths. Finding, opening and committing a checkpoint ask only a store,
// so another place to keep models is one more store.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "io/folder_writer.hpp"
#include "io/source.hpp"

namespace tonnage::io {

/// Calls are safe from any thread. A path that leads nowhere gives "no", and opening it names the
/// cause. Any other failure throws SystemError, because a guess could open the wrong file.
class Store {
 public:
  Store() = default;
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  virtual ~Store() = default;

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

  virtual SourcePtr open(const std::filesystem::path& path) const = 0;
  /// Whether the path of a source from this store now names another file, or none.
  virtual bool has_replaced(const Source& opened) const = 0;

  /// Opens a folder for a save, which creates and commits its files through the result.
  virtual std::unique_ptr<FolderWriter> write_to(const std::filesystem::path& folder,
                                                 MissingFolder missing) const = 0;
};

using StorePtr = std::shared_ptr<const Store>;

/// The store that a caller's path lies in, which is the local file system.
StorePtr store_of(const std::filesystem::path& path);

}  // namespace tonnage::io
