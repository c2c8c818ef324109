#include "cpu/file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <tonnage/error.hpp>

#include "core/text.hpp"

namespace tonnage::cpu {

std::string checked_name(const std::filesystem::path& path) {
  std::string name = detail::printable(path.native());
  if (path.native().find('\0') != std::string::npos) {
    throw ValueError(fmt::format("{}: a path can't hold a NUL", name));
  }
  return name;
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
File::File(const std::filesystem::path& path, int flags)
    : name_(checked_name(path)),
      descriptor_(open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666)) {
  inspect();
}

File::File(Descriptor descriptor, std::string name)
    : name_(std::move(name)), descriptor_(std::move(descriptor)) {
  inspect();
}

void File::inspect() {
  struct stat status {};
  if (descriptor() < 0 || fstat(descriptor(), &status) != 0) {
    throw SystemError(name_, errno);
  }
  if (S_ISDIR(status.st_mode)) {
    throw SystemError(name_, EISDIR);
  }
  if (!S_ISREG(status.st_mode)) {
    throw ValueError(
        fmt::format("{}: is a pipe or a device; save its contents to a file first", name_));
  }
  size_ = static_cast<std::uint64_t>(status.st_size);
}

bool File::is_removed() const {
  struct stat status {};
  if (fstat(descriptor(), &status) != 0) {
    throw SystemError(name_, errno);
  }
  return status.st_nlink == 0;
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
          size_, offset + done));
    } else {
      const int error = errno;
      throw SystemError(fmt::format("{}: can't read at byte {}", name_, offset + done), error);
    }
  }
}

std::string File::read_text(std::uint64_t offset, std::size_t bytes) const {
  std::string text(bytes, '\0');
  read(text.data(), bytes, offset);
  return text;
}

}  // namespace tonnage::cpu
