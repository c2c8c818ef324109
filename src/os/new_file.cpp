#include "os/new_file.hpp"

#include <fmt/format.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>

#include "core/scratch.hpp"
#include "os/pages.hpp"
#include "os/permissions.hpp"

namespace tonnage::os {
namespace {

/// Smaller ones may share their pages with writes that are yet to come.
constexpr std::size_t large_write = 256 * detail::kib;

constexpr std::string_view hidden_start = ".tonnage-";
constexpr std::string_view publishing_end = ".link";

std::string hidden_entry(std::string_view end) {
  std::random_device random;
  return fmt::format("{}{:08x}{:08x}{}", hidden_start, random(), random(), end);
}

std::string path_of(int descriptor) { return fmt::format("/proc/self/fd/{}", descriptor); }

/// Backs a range of a tmpfs file with one huge page and maps it, or returns null. Plain writes to
/// a file take turns, and spend most of their time on making small pages.
Page map_huge_page(int descriptor, std::uint64_t offset) {
  using detail::page_bytes;
  constexpr int collapse = 25;  // MADV_COLLAPSE, from Linux 6.1.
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

}  // namespace

// Delegating makes the destructor run if the body throws.
NewFile::NewFile(const Folder& folder, const std::string& entry, const std::string& like,
                 std::uint64_t size)
    : NewFile(folder) {
  entry_ = entry;
  const std::optional<Permissions> old = Permissions::of(folder, like);
  create(old ? 0600 : 0666);
  check(!old || old->give_to(descriptor()), "keep the permissions");
  set_size(size);
}

NewFile::~NewFile() {
  descriptor_ = Descriptor();  // Before the name goes, or NFS keeps the file under another.
  if (!hidden_.empty()) {
    static_cast<void>(unlinkat(folder_.descriptor(), hidden_.c_str(), 0));
  }
}

void NewFile::check(bool succeeded, const char* what) const {
  if (!succeeded) {
    const int error = errno;
    folder_.fail(error, entry_, fmt::format("can't {}", what));
  }
}

void NewFile::create(mode_t mode) {
  constexpr int flags = O_RDWR | O_CLOEXEC;
  if (access(path_of(folder_.descriptor()).c_str(), F_OK) == 0) {  // `publish` links from there.
    descriptor_ = Descriptor(openat(folder_.descriptor(), ".", flags | O_TMPFILE, mode));
  }
  if (descriptor() < 0) {
    std::string entry = hidden_entry(".part");
    descriptor_ =
        Descriptor(openat(folder_.descriptor(), entry.c_str(), flags | O_CREAT | O_EXCL, mode));
    check(descriptor() >= 0, "create");
    hidden_ = std::move(entry);
  }
}

void NewFile::limit_access_to(const Folder& folder, const std::string& original) const {
  const std::optional<Permissions> allowed = Permissions::of(folder, original);
  if (!allowed) {
    folder.fail(ENOENT, original);
  }
  check(allowed->limit(descriptor()), "set the permissions");
}

void NewFile::set_size(std::uint64_t size) {
  struct statfs system {};
  check(fstatfs(descriptor(), &system) == 0, "create");
  in_memory_ = system.f_type == TMPFS_MAGIC;
  const auto length = static_cast<off_t>(size);
  // A disk that is too full says so at once. In memory, one thread would allocate every page.
  check(in_memory_ || size == 0 ||
            uninterrupted([&] { return fallocate(descriptor(), 0, 0, length); }) == 0 ||
            errno == EOPNOTSUPP,
        "write");
  check(uninterrupted([&] { return ftruncate(descriptor(), length); }) == 0, "write");
}

void NewFile::write(std::uint64_t offset, std::size_t bytes,
                    const std::function<void(std::byte*)>& fill) const {
  if (in_memory_ && bytes == detail::page_bytes && offset % bytes == 0) {
    if (const Page page = map_huge_page(descriptor(), offset)) {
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
    static_cast<void>(sync_file_range(descriptor(), static_cast<off_t>(offset),
                                      static_cast<off_t>(bytes), SYNC_FILE_RANGE_WRITE));
  }
}

void NewFile::write(std::uint64_t offset, std::string_view text) const {
  for (std::size_t done = 0; done < text.size();) {
    const ssize_t wrote = uninterrupted([&] {
      return pwrite(descriptor(), text.data() + done, text.size() - done,
                    static_cast<off_t>(offset + done));
    });
    check(wrote > 0, "write");
    done += static_cast<std::size_t>(wrote);
  }
}

void NewFile::copy(const File& from) const {
  for (std::uint64_t done = 0; done < from.size(); done += detail::page_bytes) {
    const std::size_t bytes = std::min<std::uint64_t>(detail::page_bytes, from.size() - done);
    write(done, bytes, [&](std::byte* data) { from.read(data, bytes, done); });
  }
  from.check_unchanged();
}

void NewFile::sync() const {
  check(uninterrupted([&] { return fsync(descriptor()); }) == 0, "write");
}

void NewFile::publish(const std::string& entry) {
  const int folder = folder_.descriptor();
  if (hidden_.empty()) {  // A link can't replace a name.
    std::string hidden = hidden_entry(publishing_end);
    check(linkat(AT_FDCWD, path_of(descriptor()).c_str(), folder, hidden.c_str(),
                 AT_SYMLINK_FOLLOW) == 0,
          "create");
    hidden_ = std::move(hidden);
  }
  check(renameat(folder, hidden_.c_str(), folder, entry.c_str()) == 0, "replace");
  hidden_.clear();
}

bool NewFile::is_unfinished(std::string_view entry) {
  return entry.starts_with(hidden_start) && entry.ends_with(publishing_end);
}

}  // namespace tonnage::os
