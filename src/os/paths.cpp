#include "os/paths.hpp"

#include <dirent.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <tonnage/error.hpp>
#include <tonnage/interop/tools.hpp>

namespace tonnage::os {
namespace {

namespace fs = std::filesystem;

template <class Question>
auto ask_about(const fs::path& path, const Question& question) {
  std::error_code error;
  auto answer = question(error);
  if (error && !leads_nowhere(error)) {
    fail_at(path, error.value());
  }
  return answer;
}

fs::file_status own_status(const fs::path& path) {
  return ask_about(path, [&](std::error_code& error) { return fs::symlink_status(path, error); });
}

}  // namespace

bool leads_nowhere(std::error_code error) {
  using enum std::errc;
  return error == no_such_file_or_directory || error == not_a_directory ||
         error == too_many_symbolic_link_levels || error == filename_too_long ||
         error == permission_denied;
}

fs::file_status status_of(const fs::path& path) {
  return ask_about(path, [&](std::error_code& error) { return fs::status(path, error); });
}

bool has_entry(const fs::path& path) { return fs::exists(own_status(path)); }

std::optional<FileId> id_of(const fs::path& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) == 0) {
    return FileId{status.st_dev, status.st_ino};
  }
  if (const int error = errno;
      !leads_nowhere({error, std::generic_category()}) && error != ESTALE) {
    fail_at(path, error);
  }
  return std::nullopt;
}

std::string start_of(const fs::path& path, std::size_t most) {
  if (!is_regular_file(status_of(path))) {
    return {};
  }
  const File file(path);
  std::string text(std::min<std::uint64_t>(file.size(), most), '\0');
  file.read(text.data(), text.size(), 0);
  return text;
}

fs::path link_target(const fs::path& path) {
  if (!fs::is_symlink(own_status(path))) {
    return {};
  }
  return ask_about(path, [&](std::error_code& error) { return fs::read_symlink(path, error); });
}

// fs::directory_iterator calls std::terminate when memory runs out.
std::set<std::string> entries_in(const fs::path& folder,
                                 const std::function<bool(std::string_view)>& wanted) {
  checked_name(folder);
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.empty() ? "." : folder.c_str()),
                                                    &closedir);
  std::set<std::string> entries;
  while (listing) {
    errno = 0;
    const dirent* const entry = readdir(listing.get());  // NOLINT(concurrency-mt-unsafe)
    if (entry == nullptr) {
      break;
    }
    if (wanted(entry->d_name)) {
      entries.emplace(entry->d_name);
    }
  }
  if (errno != 0) {
    fail_at(folder, errno);
  }
  return entries;
}

fs::path absolute_path(const fs::path& path) {
  return ask_about(
      path, [&](std::error_code& error) { return fs::absolute(path.empty() ? "." : path, error); });
}

fs::path real_path(const fs::path& path) {
  const fs::path absolute = absolute_path(path);
  return ask_about(path,
                   [&](std::error_code& error) { return fs::weakly_canonical(absolute, error); });
}

}  // namespace tonnage::os

void tonnage::detail::refuse_text_over_checkpoint(const std::filesystem::path& path) {
  const std::filesystem::path ending = path.extension();
  // Every binary format of weights has a zero in its first bytes.
  if (ending == ".safetensors" || ending == ".npy" || ending == ".json" ||
      os::start_of(path, 64).find('\0') != std::string::npos) {
    throw ValueError(os::checked_name(path) +
                     ": this looks like a checkpoint's file; write the output to another name");
  }
}
