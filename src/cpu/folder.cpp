#include "cpu/folder.hpp"

#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <thread>
#include <tonnage/error.hpp>

#include "cpu/file.hpp"

namespace tonnage::cpu {

Folder::Folder(const std::filesystem::path& path) : path_(path) {
  const std::string name = checked_name(path / "");
  descriptor_ =
      Descriptor(open(path.empty() ? "." : path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (descriptor() < 0) {
    throw SystemError(name.empty() ? "./" : name, errno);
  }
}

Folder::~Folder() {
  // Closing alone would leave the lock with any child that was forked meanwhile.
  static_cast<void>(flock(descriptor(), LOCK_UN));
}

std::string Folder::name_of(const std::string& entry) const { return checked_name(path_ / entry); }

bool Folder::has(const std::string& entry) const {
  struct stat status {};
  if (fstatat(descriptor(), entry.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0) {
    return true;
  }
  if (const int error = errno; error != ENOENT) {
    throw SystemError(name_of(entry), error);
  }
  return false;
}

void Folder::remove(const std::string& entry) const {
  if (unlinkat(descriptor(), entry.c_str(), 0) != 0 && errno != ENOENT) {
    const int error = errno;
    throw SystemError(name_of(entry) + ": can't remove", error);
  }
}

void Folder::sync() const {
  // EINVAL comes from file systems that have nothing to do for a folder.
  if (uninterrupted([&] { return fsync(descriptor()); }) != 0 && errno != EINVAL) {
    const int error = errno;
    throw SystemError(name_of(".") + ": can't flush", error);
  }
}

void Folder::lock(const std::function<void()>& waiting) const {
  using namespace std::chrono_literals;
  const auto limit = std::chrono::steady_clock::now() + 30s;
  while (flock(descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    if (std::chrono::steady_clock::now() > limit) {
      throw SystemError(name_of(".") + ": another program has held this folder's flock for 30 s",
                        EWOULDBLOCK);
    }
    waiting();
    std::this_thread::sleep_for(2ms);
  }
}

}  // namespace tonnage::cpu
