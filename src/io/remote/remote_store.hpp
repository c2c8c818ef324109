// What the stores on a server share: the keys that their paths stand for, and a memory of answers.
//
// Finding a checkpoint asks many small questions, and each answer costs a round trip. So a store
// keeps the files that it has opened and the folders that it has listed, until `refresh`.
#pragma once

#include <exception>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "io/remote/client.hpp"
#include "io/store.hpp"

namespace tonnage::io {

class RemoteStore : public Store {
 public:
  bool is_local() const override { return false; }
  bool has(const std::filesystem::path& path) const override { return is_file(path); }
  bool is_file(const std::filesystem::path& path) const override;
  bool is_folder(const std::filesystem::path& path) const override;
  std::set<std::string> list_if(
      const std::filesystem::path& folder,
      const std::function<bool(std::string_view)>& is_wanted) const override;
  std::filesystem::path absolute(const std::filesystem::path& path) const override { return path; }
  std::string id_of(const std::filesystem::path& path) const override;
  void refresh() const override;

  SourcePtr open(const std::filesystem::path& path) const override;
  bool has_replaced(const Source& opened) const override;
  std::unique_ptr<FolderWriter> write_to(const std::filesystem::path& folder,
                                         MissingFolder missing) const override;

 protected:
  struct Folder {
    bool exists = false;
    std::set<std::string> files{};
    std::set<std::string> folders{};
    /// Whether a file that isn't listed is known to be missing.
    bool is_whole = true;
  };

  /// All the store's paths start with `root`. `server` tells apart two stores with one root.
  RemoteStore(std::string root, std::string server, UsualNames usual = {})
      : root_(std::move(root)), server_(std::move(server)), usual_(std::move(usual)) {}

  /// What follows the root, with no slash at either end. Throws ValueError for a path that could
  /// lead out of the root, so that no file's contents can name another server or a local file.
  std::string key_of(const std::filesystem::path& path) const;
  /// For a folder that can't be listed: those of the usual names that it has.
  Folder try_usual_names(const std::filesystem::path& folder) const;
  bool knows_usual_names() const { return usual_ != nullptr; }

  /// Throws a Fault if there is no such file.
  virtual SourcePtr open_anew(const std::filesystem::path& path) const = 0;
  virtual Folder list_anew(const std::filesystem::path& path) const = 0;
  virtual bool means_missing(const std::filesystem::path& path, const Fault& fault) const;

 private:
  /// A file, or the fault that says it is missing.
  struct Found {
    SourcePtr file;
    std::exception_ptr fault;
  };

  Found find(const std::filesystem::path& path) const;
  std::shared_ptr<const Folder> folder_at(const std::filesystem::path& path) const;
  /// Null if the folder that holds the key hasn't been listed whole.
  std::shared_ptr<const Folder> listed_parent(const std::string& key) const;

  std::string root_;
  std::string server_;
  UsualNames usual_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, Found> files_;
  mutable std::map<std::string, std::shared_ptr<const Folder>> folders_;
};

// Each takes a URL of its own scheme.
StoredPath in_web_store(const std::string& url, const Remote& remote, UsualNames usual);
StoredPath in_hub_store(const std::string& url, const Remote& remote);
StoredPath in_bucket(const std::string& url, const Remote& remote, UsualNames usual);

}  // namespace tonnage::io
