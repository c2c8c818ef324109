// Questions about paths. A path that leads nowhere gives "no", and opening it then names the cause.
// Any other failure throws SystemError, because a guess could open or replace the wrong file.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <system_error>

namespace tonnage::cpu {

/// Whether the error says only that the path leads to nothing that this process may see.
bool leads_nowhere(std::error_code error);

/// Follows links.
std::filesystem::file_status status_of(const std::filesystem::path& path);
inline bool is_folder(const std::filesystem::path& path) { return is_directory(status_of(path)); }
/// A broken link counts too.
bool has_entry(const std::filesystem::path& path);
/// Empty unless `path` is a link.
std::filesystem::path link_target(const std::filesystem::path& path);
/// Always throws if the folder can't be read.
std::set<std::string> entries_in(const std::filesystem::path& folder);

std::filesystem::path absolute_path(const std::filesystem::path& path);
/// Whether they lead to one file, or are one path.
bool is_same(const std::filesystem::path& a, const std::filesystem::path& b);

}  // namespace tonnage::cpu
