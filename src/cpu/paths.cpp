#include "cpu/paths.hpp"

#include <dirent.h>

#include <cerrno>
#include <memory>
#include <tonnage/error.hpp>

#include "cpu/file.hpp"

namespace tonnage::cpu {
namespace {

namespace fs = std::filesystem;

template <class Question>
auto ask_about(const fs::path& path, const Question& question) {
  std::error_code error;
  auto answer = question(error);
  if (error && !leads_nowhere(error)) {
    throw SystemError(checked_name(path), error.value());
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

fs::path link_target(const fs::path& path) {
  if (!fs::is_symlink(own_status(path))) {
    return {};
  }
  return ask_about(path, [&](std::error_code& error) { return fs::read_symlink(path, error); });
}

// fs::directory_iterator calls std::terminate when memory runs out.
std::set<std::string> entries_in(const fs::path& folder) {
  const std::string name = checked_name(folder);
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), &closedir);
  std::set<std::string> entries;
  while (listing) {
    errno = 0;
    const dirent* const entry = readdir(listing.get());  // NOLINT(concurrency-mt-unsafe)
    if (entry == nullptr) {
      break;
    }
    entries.emplace(entry->d_name);
  }
  if (errno != 0) {
    throw SystemError(name, errno);
  }
  return entries;
}

fs::path absolute_path(const fs::path& path) {
  return path.empty()
             ? path
             : ask_about(path, [&](std::error_code& error) { return fs::absolute(path, error); });
}

bool is_same(const fs::path& a, const fs::path& b) {
  // Two pipes or devices can't be compared.
  return absolute_path(a) == absolute_path(b) ||
         (!fs::is_other(status_of(a)) &&
          ask_about(b, [&](std::error_code& error) { return fs::equivalent(a, b, error); }));
}

}  // namespace tonnage::cpu
