// A store holds sources under paths. Finding and opening a checkpoint ask only a store, so another
// place to keep models is one more store.
#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string>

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
  /// The names in a folder, without the hidden ones that macOS and git add.
  virtual std::set<std::string> list(const std::filesystem::path& folder) const = 0;
  /// A path that names the same thing from any current folder.
  virtual std::filesystem::path absolute(const std::filesystem::path& path) const = 0;

  virtual SourcePtr open(const std::filesystem::path& path) const = 0;
  /// Whether the path of a source from this store now names another file, or none.
  virtual bool has_replaced(const Source& opened) const = 0;
};

using StorePtr = std::shared_ptr<const Store>;

/// The store that a caller's path lies in, which is the local file system.
StorePtr store_of(const std::filesystem::path& path);

}  // namespace tonnage::io
