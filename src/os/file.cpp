#include "os/file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <tonnage/error.hpp>
#include <tonnage/interop/urls.hpp>

namespace tonnage::os {

std::string checked_name(const std::filesystem::path& path) {
  std::string name = detail::shown(path);
  if (path.native().find('\0') != std::string::npos) {
    throw ValueError(fmt::format("{}: a path can't hold a NUL", name));
  }
  return name;
}

void fail_at(const std::filesystem::path& path, int error, std::string_view doing) {
  const std::string name = checked_name(path);
  throw SystemError(doing.empty() ? name : fmt::format("{}: {}", name, doing), error, path);
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
File::File(const std::filesystem::path& path, int flags)
    : path_(path),
      name_(checked_name(path)),
      descriptor_(open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666)) {
  inspect();
}

File::File(Descriptor descriptor, std::string name, std::filesystem::path path)
    : path_(std::move(path)), name_(std::move(name)), descriptor_(std::move(descriptor)) {
  inspect();
}

void File::inspect() {
  if (descriptor() < 0 || fstat(descriptor(), &opened_) != 0) {
    throw SystemError(name_, errno, path_);
  }
  if (S_ISDIR(opened_.st_mode)) {
    throw SystemError(name_, EISDIR, path_);
  }
  if (!S_ISREG(opened_.st_mode)) {
    throw ValueError(
        fmt::format("{}: is a pipe or a device; save its contents to a file first", name_));
  }
  size_ = static_cast<std::uint64_t>(opened_.st_size);
}

struct stat File::status() const {
  struct stat now {};
  if (fstat(descriptor(), &now) != 0) {
    throw SystemError(name_, errno, path_);
  }
  return now;
}

void File::check_not_removed() const {
  if (opened_.st_nlink != 0 && status().st_nlink == 0) {
    throw FormatError(name_ + ": the file was removed or replaced after it was opened");
  }
}

// The time of the last change of status is no guide, as a new link to the file sets that too.
void File::check_unchanged() const {
  const struct stat now = status();
  const std::atomic_ref was_seen_changed(was_seen_changed_);
  if (was_seen_changed || now.st_size != opened_.st_size ||
      now.st_mtim.tv_sec != opened_.st_mtim.tv_sec ||
      now.st_mtim.tv_nsec != opened_.st_mtim.tv_nsec) {
    was_seen_changed = true;
    throw FormatError(fmt::format("{}: the file {} after it was opened; open it again", name_,
                                  now.st_size < opened_.st_size ? "shrank" : "was rewritten"));
  }
}

void File::read(void* dst, std::size_t bytes, std::uint64_t offset) const {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t got = uninterrupted([&] {
      return pread(descriptor(), static_cast<std::byte*>(dst) + done, bytes - done,
                   static_cast<off_t>(offset + done));
    });
    if (got > 0) {
      done += static_cast<std::size_t>(got);
    } else if (got == 0) {
      throw FormatError(fmt::format(
          "{}: the file shrank after it was opened: it had {} bytes, and byte {} is gone", name_,
          size(), offset + done));
    } else {
      const int error = errno;
      throw SystemError(fmt::format("{}: can't read at byte {}", name_, offset + done), error,
                        path_);
    }
  }
}

}  // namespace tonnage::os
