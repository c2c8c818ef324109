// What a front needs of URLs besides the checkpoints at them.
#pragma once

#include <filesystem>
#include <string>
#include <tonnage/export.hpp>
#include <tonnage/remote.hpp>
#include <tonnage/source.hpp>
#include <vector>

namespace tonnage::detail {

/// Whether the path starts with a scheme and "://", even one that Tonnage doesn't know. One that
/// it knows counts with a single slash too, so that a damaged URL never names a local folder.
TONNAGE_API bool is_url(const std::filesystem::path& path) noexcept;

/// A path as messages show it: printable, and without the password or the query of a URL.
TONNAGE_API std::string shown(const std::filesystem::path& path);

// These take a URL or a local path, and throw SystemError.

/// The names in a folder, hidden ones too. A missing folder has none.
TONNAGE_API std::vector<std::string> list_folder(const std::filesystem::path& folder,
                                                 const Remote& remote);
/// The file as it is now. Reading it once it has changed throws FormatError.
TONNAGE_API Source open_file(const std::filesystem::path& path, const Remote& remote);

}  // namespace tonnage::detail
