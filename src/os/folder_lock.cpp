#include "os/folder_lock.hpp"

#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <chrono>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "core/fork.hpp"

namespace tonnage::os {
namespace {

constexpr const char* lock_entry = ".tonnage.lock";
constexpr const char* cannot_lock = "can't lock the folder";

/// The descriptors of the locks that are alive, which a forked child closes.
struct LockDescriptors {
  void in_child() {
    for (Descriptor* const descriptor : all) {
      *descriptor = Descriptor();
    }
    all.clear();
  }

  /// Held while a lock's descriptors change, but for no call that could hang.
  std::mutex mutex;
  std::vector<Descriptor*> all;
};

LockDescriptors& lock_descriptors() { return detail::kept_across_forks<LockDescriptors>(); }

std::time_t last_change_of(const Folder& folder) {
  struct stat status {};
  if (fstat(folder.descriptor(), &status) != 0) {
    folder.fail(errno, "", cannot_lock);
  }
  return status.st_mtime;
}

}  // namespace

// Delegating makes the destructor run if the body throws.
FolderLock::FolderLock(const Folder& folder, const std::function<void()>& waiting)
    : FolderLock(folder) {
  using namespace std::chrono_literals;
  open_folder();
  std::chrono::steady_clock::time_point limit;
  std::optional<std::time_t> seen;
  while (!try_lock(own_folder_.get()) || !try_lock_file()) {
    // Each turn changes the folder, so a long queue of ranks doesn't count as one stuck holder.
    if (const std::time_t changed = last_change_of(folder);
        std::exchange(seen, changed) != changed) {
      limit = std::chrono::steady_clock::now() + 30s;
    } else if (std::chrono::steady_clock::now() > limit) {
      folder.fail(EWOULDBLOCK, "", "another program has held this folder's lock for 30 s");
    }
    waiting();
    std::this_thread::sleep_for(2ms);
  }
}

// Closing alone would leave the locks with a child that was made without the fork handlers.
FolderLock::~FolderLock() {
  if (file_.get() >= 0) {
    static_cast<void>(unlinkat(folder_.descriptor(), lock_entry, 0));
    static_cast<void>(flock(file_.get(), LOCK_UN));
  }
  if (own_folder_.get() >= 0) {
    static_cast<void>(flock(own_folder_.get(), LOCK_UN));
    detail::attempt([&] {
      auto& [mutex, all] = lock_descriptors();
      const std::lock_guard lock(mutex);
      std::erase_if(all, [&](Descriptor* each) { return each == &own_folder_ || each == &file_; });
    });
  }
}

void FolderLock::open_folder() {
  auto& [mutex, all] = lock_descriptors();
  Descriptor opened(openat(folder_.descriptor(), ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (opened.get() < 0) {
    folder_.fail(errno, "", cannot_lock);
  }
  const std::lock_guard lock(mutex);
  all.insert(all.end(), {&own_folder_, &file_});
  own_folder_ = std::move(opened);
}

bool FolderLock::try_lock(int descriptor) const {
  if (flock(descriptor, LOCK_EX | LOCK_NB) == 0 || errno == ENOLCK || errno == ENOSYS ||
      errno == EOPNOTSUPP || errno == EINVAL || errno == EBADF) {
    return true;
  }
  if (errno != EWOULDBLOCK && errno != ESTALE) {
    folder_.fail(errno, "", cannot_lock);
  }
  return false;
}

bool FolderLock::try_lock_file() {
  const auto open_file = [&](int flags, struct stat& status) {
    Descriptor file(openat(folder_.descriptor(), lock_entry,
                           flags | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0666));
    if (file.get() < 0 && errno == EACCES) {  // Another user's, which a kill may have left.
      file = Descriptor(openat(folder_.descriptor(), lock_entry, O_NOFOLLOW | O_CLOEXEC));
    }
    if (file.get() >= 0 && fstat(file.get(), &status) == 0) {
      return file;
    }
    if (errno != ESTALE && (errno != ENOENT || (flags & O_CREAT) != 0)) {
      folder_.fail(errno, "", cannot_lock);
    }
    return Descriptor();
  };
  struct stat locked {};
  Descriptor file = open_file(O_RDWR | O_CREAT, locked);
  if (file.get() < 0 || !try_lock(file.get())) {
    return false;
  }
  // The last holder may have removed this file. Only an open is sure to ask an NFS server.
  struct stat named {};
  if (open_file(O_RDONLY, named).get() < 0 || named.st_ino != locked.st_ino) {
    return false;
  }
  const std::lock_guard lock(lock_descriptors().mutex);
  file_ = std::move(file);
  return true;
}

}  // namespace tonnage::os
