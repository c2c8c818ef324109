#include "io/remote/remote_store.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <iterator>
#include <tonnage/interop/urls.hpp>

#include "os/workers.hpp"

namespace tonnage::io {
namespace {

namespace fs = std::filesystem;

std::string last_name_of(const std::string& key) { return key.substr(key.rfind('/') + 1); }

}  // namespace

std::string RemoteStore::key_of(const fs::path& path) const {
  const std::string& text = path.native();
  const std::string within =
      text.substr(std::min(root_.size(), text.size())) + (text.ends_with('/') ? "" : "/");
  if (!text.starts_with(root_) || !within.starts_with('/') ||
      std::ranges::any_of(std::array{"//", "/./", "/../"}, [&](const char* step) {
        return within.find(step) != std::string::npos;
      })) {
    throw ValueError(
        fmt::format(R"({}: a URL must stay within {}, and can't hold an empty step, "." or "..")",
                    detail::shown(path), detail::shown(root_)));
  }
  return within.size() == 1 ? "" : within.substr(1, within.size() - 2);
}

std::string RemoteStore::id_of(const fs::path& path) const {
  return fmt::format("{}/{} at {}", root_, key_of(path), server_);
}

void RemoteStore::refresh() const {
  const std::lock_guard lock(mutex_);
  files_.clear();
  folders_.clear();
}

bool RemoteStore::means_missing(const fs::path& /*path*/, const Fault& fault) const {
  return fault.status == 404 && fault.reason != "NoSuchBucket";
}

RemoteStore::Found RemoteStore::find(const fs::path& path) const {
  const std::string key = key_of(path);
  if (const std::lock_guard lock(mutex_); files_.contains(key)) {
    return files_.at(key);
  }
  Found found;
  try {
    found.file = open_anew(path);
  } catch (const Fault& fault) {
    if (!means_missing(path, fault)) {
      throw;
    }
    found.fault = std::current_exception();
  }
  const std::lock_guard lock(mutex_);
  return files_[key] = found;
}

SourcePtr RemoteStore::open(const fs::path& path) const {
  const Found found = find(path);
  if (!found.file) {
    std::rethrow_exception(found.fault);
  }
  return found.file;
}

bool RemoteStore::has_replaced(const Source& opened) const {
  refresh();
  const SourcePtr now = find(opened.path()).file;
  return !now || now->version() != opened.version();
}

RemoteStore::Folder RemoteStore::try_usual_names(const fs::path& folder) const {
  const std::vector<std::string> names = usual_ ? usual_() : std::vector<std::string>();
  os::parallel_for_disk(names.size(), names.size(),
                        [&](std::size_t at) { find(folder / names[at]); });
  Folder found{.exists = true, .is_whole = false};
  std::ranges::copy_if(
      names, std::inserter(found.files, found.files.end()),
      [&](const std::string& name) { return find(folder / name).file != nullptr; });
  if (found.files.empty() && !names.empty()) {
    open(folder / names.front());  // That names the cause.
  }
  return found;
}

std::shared_ptr<const RemoteStore::Folder> RemoteStore::folder_at(const fs::path& path) const {
  const std::string key = key_of(path);
  if (const std::lock_guard lock(mutex_); folders_.contains(key)) {
    return folders_.at(key);
  }
  const auto folder = std::make_shared<const Folder>(list_anew(path));
  const std::lock_guard lock(mutex_);
  return folders_[key] = folder;
}

std::shared_ptr<const RemoteStore::Folder> RemoteStore::listed_parent(
    const std::string& key) const {
  const std::size_t slash = key.rfind('/');
  const std::lock_guard lock(mutex_);
  const auto found = folders_.find(key.substr(0, slash == std::string::npos ? 0 : slash));
  return found != folders_.end() && found->second->is_whole ? found->second : nullptr;
}

bool RemoteStore::is_file(const fs::path& path) const {
  const std::string key = key_of(path);
  if (key.empty() || !path.has_filename()) {
    return false;
  }
  const auto parent = listed_parent(key);
  return parent ? parent->files.contains(last_name_of(key)) : find(path).file != nullptr;
}

bool RemoteStore::is_folder(const fs::path& path) const {
  const std::string key = key_of(path);
  if (key.empty() || is_file(path)) {
    return key.empty();
  }
  const auto parent = listed_parent(key);
  return parent ? parent->folders.contains(last_name_of(key)) : folder_at(path)->exists;
}

std::set<std::string> RemoteStore::list_if(
    const fs::path& folder, const std::function<bool(std::string_view)>& is_wanted) const {
  const auto listed = folder_at(folder);
  std::set<std::string> names;
  for (const std::set<std::string>* const some : {&listed->files, &listed->folders}) {
    std::ranges::copy_if(*some, std::inserter(names, names.end()), std::cref(is_wanted));
  }
  return names;
}

std::unique_ptr<FolderWriter> RemoteStore::write_to(const fs::path& folder,
                                                    MissingFolder /*missing*/) const {
  throw SystemError(detail::shown(folder), EROFS, detail::shown(folder));
}

}  // namespace tonnage::io
