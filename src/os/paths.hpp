// Questions about paths. A path that leads nowhere gives "no", and opening it then names the cause.
// Any other failure throws SystemError, because a guess could open or replace the wrong file.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <system_error>

#include "os/file.hpp"

namespace tonnage::os {

/// Whether the error says only that the path leads to nothing that this process may see.
bool leads_nowhere(std::error_code error);

/// Follows links.
std::filesystem::file_status status_of(const std::filesystem::path& path);
inline bool is_folder(const std::filesystem::path& path) { return is_directory(status_of(path)); }
/// A broken link counts too.
bool has_entry(const std::filesystem::path& path);
/// Follows links.
std::optional<FileId> id_of(const std::filesystem::path& path);
/// A file's first bytes, up to `most`. Empty unless `path` leads to a regular file.
std::string start_of(const std::filesystem::path& path, std::size_t most);

/// Empty unless `path` is a link.
std::filesystem::path link_target(const std::filesystem::path& path);
/// The names in a folder that are `wanted`. Always throws if the folder can't be read.
std::set<std::string> entries_in(const std::filesystem::path& folder,
                                 const std::function<bool(std::string_view)>& wanted);
/// Whether a name in a folder isn't hidden, as those that macOS and git add are.
inline bool is_visible(std::string_view entry) { return !entry.starts_with('.'); }

/// An empty path is the current folder.
std::filesystem::path absolute_path(const std::filesystem::path& path);
/// Absolute, and with the links resolved in as much of it as exists.
std::filesystem::path real_path(const std::filesystem::path& path);

}  // namespace tonnage::os
