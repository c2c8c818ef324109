#include "cpu/new_file.hpp"

#include <fmt/format.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <thread>
#include <tonnage/error.hpp>

#include "core/scratch.hpp"
#include "core/sizes.hpp"
#include "cpu/file.hpp"
#include "cpu/pages.hpp"

namespace tonnage::cpu {
namespace {

/// Smaller ones may share their pages with writes that are yet to come.
constexpr std::size_t large_write = 256 * detail::kib;

std::string hidden_entry() {
  std::random_device random;
  return fmt::format(".tonnage-{:08x}{:08x}.part", random(), random());
}

std::string path_of(int descriptor) { return fmt::format("/proc/self/fd/{}", descriptor); }

/// Backs a range of a tmpfs file with one huge page and maps it, or returns null. Plain writes to
/// a file take turns, and spend most of their time on making small pages.
Page map_huge_page(int descriptor, std::uint64_t offset) {
  using detail::page_bytes;
  constexpr int populate_write = 23;  // MADV_POPULATE_WRITE, from Linux 5.14.
  constexpr int collapse = 25;        // MADV_COLLAPSE, from Linux 6.1.
  Page page(reserve_pages(page_bytes));
  // Only a range that has a page can be collapsed. Populating reports what would be a SIGBUS.
  const bool ready = page &&
                     mmap(page.get(), page_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                          descriptor, static_cast<off_t>(offset)) == page.get() &&
                     madvise(page.get(), 1, populate_write) == 0 &&
                     madvise(page.get(), page_bytes, collapse) == 0 &&
                     madvise(page.get(), page_bytes, populate_write) == 0;
  return ready ? std::move(page) : nullptr;
}

/// Makes a system call again for as long as signals interrupt it.
template <class Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) {
    result = call();
  }
  return result;
}

}  // namespace

Folder::Folder(const std::filesystem::path& path) : path_(path) {
  const std::string name = checked_name(path / "");
  descriptor_ = open(path.empty() ? "." : path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor_ < 0) {
    throw SystemError(name.empty() ? "./" : name, errno);
  }
}

Folder::~Folder() {
  // Closing alone would leave the lock with any child that was forked meanwhile.
  static_cast<void>(flock(descriptor_, LOCK_UN));
  static_cast<void>(close(descriptor_));
}

std::string Folder::name_of(const std::string& entry) const { return checked_name(path_ / entry); }

bool Folder::has(const std::string& entry) const {
  struct stat status {};
  if (fstatat(descriptor_, entry.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0) {
    return true;
  }
  if (const int error = errno; error != ENOENT) {
    throw SystemError(name_of(entry), error);
  }
  return false;
}

void Folder::remove(const std::string& entry) const {
  if (unlinkat(descriptor_, entry.c_str(), 0) != 0 && errno != ENOENT) {
    const int error = errno;
    throw SystemError(name_of(entry) + ": can't remove", error);
  }
}

void Folder::sync() const {
  // EINVAL comes from file systems that have nothing to do for a folder.
  if (uninterrupted([&] { return fsync(descriptor_); }) != 0 && errno != EINVAL) {
    const int error = errno;
    throw SystemError(name_of(".") + ": can't flush", error);
  }
}

void Folder::lock(const std::function<void()>& waiting) const {
  using namespace std::chrono_literals;
  const auto limit = std::chrono::steady_clock::now() + 30s;
  while (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    if (std::chrono::steady_clock::now() > limit) {
      throw SystemError(name_of(".") + ": another program has held this folder's flock for 30 s",
                        EWOULDBLOCK);
    }
    waiting();
    std::this_thread::sleep_for(2ms);
  }
}

// Delegating makes the destructor run if the body throws.
NewFile::NewFile(const Folder& folder, const std::string& entry, const std::string& like,
                 std::uint64_t size)
    : NewFile(folder) {
  name_ = folder.name_of(entry);
  create();
  take_permissions(like);
  set_size(size);
}

NewFile::~NewFile() {
  if (descriptor_ >= 0) {
    static_cast<void>(close(descriptor_));  // `sync` has reported any error.
  }
  if (!hidden_.empty()) {
    static_cast<void>(unlinkat(folder_.descriptor(), hidden_.c_str(), 0));
  }
}

void NewFile::check(bool succeeded, const char* what) const {
  if (!succeeded) {
    const int error = errno;
    throw SystemError(fmt::format("{}: can't {}", name_, what), error);
  }
}

void NewFile::create() {
  constexpr int flags = O_RDWR | O_CLOEXEC;
  if (access(path_of(folder_.descriptor()).c_str(), F_OK) == 0) {  // `publish` links from there.
    descriptor_ = openat(folder_.descriptor(), ".", flags | O_TMPFILE, 0666);
  }
  if (descriptor_ < 0) {
    std::string entry = hidden_entry();
    descriptor_ = openat(folder_.descriptor(), entry.c_str(), flags | O_CREAT | O_EXCL, 0666);
    check(descriptor_ >= 0, "create");
    hidden_ = std::move(entry);
  }
}

void NewFile::take_permissions(const std::string& like) const {
  struct stat old {};
  if (fstatat(folder_.descriptor(), like.c_str(), &old, 0) != 0) {
    return;
  }
  // Only root may give a file away, and some file systems have no modes.
  const auto refused = [] {
    return errno == EPERM || errno == EINVAL || errno == EOPNOTSUPP || errno == ENOSYS;
  };
  check(fchown(descriptor_, old.st_uid, old.st_gid) == 0 ||
            fchown(descriptor_, static_cast<uid_t>(-1), old.st_gid) == 0 || refused(),
        "keep the owner");
  check(fchmod(descriptor_, old.st_mode & 0777) == 0 || refused(), "keep the permissions");
}

void NewFile::set_size(std::uint64_t size) {
  struct statfs system {};
  check(fstatfs(descriptor_, &system) == 0, "create");
  in_memory_ = system.f_type == TMPFS_MAGIC;
  const auto length = static_cast<off_t>(size);
  // A disk that is too full says so at once. In memory, one thread would allocate every page.
  check(in_memory_ || uninterrupted([&] { return fallocate(descriptor_, 0, 0, length); }) == 0 ||
            errno == EOPNOTSUPP,
        "write");
  check(uninterrupted([&] { return ftruncate(descriptor_, length); }) == 0, "write");
}

void NewFile::write(std::uint64_t offset, std::size_t bytes,
                    const std::function<void(std::byte*)>& fill) const {
  if (in_memory_ && bytes == detail::page_bytes && offset % bytes == 0) {
    if (const Page page = map_huge_page(descriptor_, offset)) {
      fill(page.get());
      return;
    }
  }
  const std::size_t lead = offset % alignof(std::max_align_t);
  const auto buffer = detail::scratch(lead + bytes);
  fill(buffer.get() + lead);
  write(offset, {reinterpret_cast<const char*>(buffer.get() + lead), bytes});
  if (!in_memory_ && bytes >= large_write) {
    // Only a hint that the disk may start now. `sync` reports what fails.
    static_cast<void>(sync_file_range(descriptor_, static_cast<off_t>(offset),
                                      static_cast<off_t>(bytes), SYNC_FILE_RANGE_WRITE));
  }
}

void NewFile::write(std::uint64_t offset, std::string_view text) const {
  for (std::size_t done = 0; done < text.size();) {
    const ssize_t wrote = uninterrupted([&] {
      return pwrite(descriptor_, text.data() + done, text.size() - done,
                    static_cast<off_t>(offset + done));
    });
    check(wrote > 0, "write");
    done += static_cast<std::size_t>(wrote);
  }
}

void NewFile::sync() const {
  check(uninterrupted([&] { return fsync(descriptor_); }) == 0, "write");
}

void NewFile::publish(const std::string& entry) {
  const int folder = folder_.descriptor();
  if (hidden_.empty()) {  // A link can't replace a name.
    std::string hidden = hidden_entry();
    check(linkat(AT_FDCWD, path_of(descriptor_).c_str(), folder, hidden.c_str(),
                 AT_SYMLINK_FOLLOW) == 0,
          "create");
    hidden_ = std::move(hidden);
  }
  check(renameat(folder, hidden_.c_str(), folder, entry.c_str()) == 0, "replace");
  hidden_.clear();
}

}  // namespace tonnage::cpu
