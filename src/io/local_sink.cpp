#include "io/local_sink.hpp"

#include <fmt/format.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <optional>
#include <random>
#include <tonnage/interop/sizes.hpp>
#include <utility>

#include "os/file.hpp"
#include "os/pages.hpp"
#include "os/permissions.hpp"

namespace tonnage::io {
namespace {

using detail::page_bytes;
using os::uninterrupted;

/// Smaller ones may share their pages with writes that are yet to come.
constexpr std::size_t large_write = 256 * detail::kib;

constexpr std::string_view hidden_start = ".tonnage-";
constexpr std::string_view publishing_end = ".link";

std::string hidden_entry(std::string_view end) {
  std::random_device random;
  return fmt::format("{}{:08x}{:08x}{}", hidden_start, random(), random(), end);
}

std::string path_of(int descriptor) { return fmt::format("/proc/self/fd/{}", descriptor); }

/// Maps a file at an address that suits huge pages, or returns null. One mapping serves all the
/// threads, which would otherwise spend a third of their time waiting to change the address space.
os::OwnedPages map_whole(int descriptor, std::size_t size) {
  os::OwnedPages range(os::addresses_are_limited() ? nullptr : os::reserve_pages(size), {size});
  const bool is_mapped = range && mmap(range.get(), size, PROT_READ | PROT_WRITE,
                                       MAP_SHARED | MAP_FIXED, descriptor, 0) == range.get();
  return is_mapped ? std::move(range) : nullptr;
}

/// Backs a mapped range of a tmpfs file with one huge page. Plain writes to a file take turns, and
/// spend most of their time on making small pages.
bool make_huge_page(std::byte* page) {
  // Only a range that has a page can be collapsed. Populating reports what would be a SIGBUS.
  return madvise(page, 1, os::populate_write) == 0 &&
         madvise(page, page_bytes, os::collapse_to_huge) == 0 &&
         madvise(page, page_bytes, os::populate_write) == 0;
}

/// The file keeps its bytes. If this fails, they only count as the process's memory for longer.
void let_go_of(std::byte* page) { static_cast<void>(madvise(page, page_bytes, MADV_DONTNEED)); }

auto type_of_file_system(int descriptor) {
  struct statfs system {};
  return fstatfs(descriptor, &system) == 0 ? std::optional(system.f_type) : std::nullopt;
}

bool is_unsupported(int error) { return error == ENOSYS || error == EOPNOTSUPP; }

}  // namespace

// Only FUSE is tried with a real file, since the kernel answers for a missing name without asking
// the file system. A mounted bucket drops a file whose first write failed, so none is left there.
bool needs_writing_in_place(const os::Folder& folder) {
  const int parent = folder.descriptor();
  const std::string first = hidden_entry(publishing_end);
  const std::string second = hidden_entry(publishing_end);
  const auto type = type_of_file_system(parent);
  if (!type) {
    folder.fail(errno, "");
  }
  const bool is_fuse = *type == FUSE_SUPER_MAGIC;
  bool writes_only_in_order = false;
  if (is_fuse) {
    const os::Descriptor file(
        openat(parent, first.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (file.get() < 0) {
      folder.fail(errno, "", "can't create a file");
    }
    writes_only_in_order = uninterrupted([&] { return pwrite(file.get(), "", 1, 1); }) < 0 &&
                           (errno == EINVAL || errno == ESPIPE || is_unsupported(errno));
  }
  const int error = renameat(parent, first.c_str(), parent, second.c_str()) == 0 ? 0 : errno;
  if (is_fuse) {
    static_cast<void>(unlinkat(parent, (error == 0 ? second : first).c_str(), 0));
  }
  if (writes_only_in_order || is_unsupported(error) || (is_fuse && error == EPERM)) {
    return true;
  }
  // In a folder that can't be written, making the save's own file names the cause.
  if (error != 0 && error != ENOENT && error != EROFS && error != EACCES && error != EPERM) {
    folder.fail(error, "", "can't rename a file");
  }
  return false;
}

bool is_unfinished(std::string_view name) {
  return name.starts_with(hidden_start) && name.ends_with(publishing_end);
}

// Delegating makes the destructor run if the body throws.
LocalSink::LocalSink(const os::Folder& folder, const NewFile& file, bool in_place)
    : LocalSink(folder, in_place) {
  name_ = file.name;
  const std::optional<os::Permissions> old = os::Permissions::of(folder, file.like);
  const mode_t mode = old ? 0600 : 0666;
  in_place ? create_named(name_, O_WRONLY | (file.overwrites ? O_TRUNC : O_EXCL), mode)
           : create_unnamed(mode);
  check(!old || old->give_to(descriptor()), "keep the permissions");
  if (!file.original.empty()) {
    const auto allowed =
        os::Permissions::of(os::Folder(file.original.parent_path()), file.original.filename());
    if (!allowed) {
      os::fail_at(file.original, ENOENT);
    }
    check(allowed->limit(descriptor()), "set the permissions");
  }
  if (!in_place) {
    set_size(file.size);
  }
}

LocalSink::~LocalSink() {
  descriptor_ = os::Descriptor();  // Before the name goes, or NFS keeps the file under another.
  if (!unpublished_.empty()) {
    static_cast<void>(unlinkat(folder_.descriptor(), unpublished_.c_str(), 0));
  }
}

void LocalSink::check(bool succeeded, const char* what) const {
  if (!succeeded) {
    const int error = errno;
    folder_.fail(error, name_, fmt::format("can't {}", what));
  }
}

void LocalSink::create_unnamed(mode_t mode) {
  if (access(path_of(folder_.descriptor()).c_str(), F_OK) == 0) {  // `publish` links from there.
    descriptor_ =
        os::Descriptor(openat(folder_.descriptor(), ".", O_RDWR | O_CLOEXEC | O_TMPFILE, mode));
  }
  if (descriptor() < 0) {
    create_named(hidden_entry(".part"), O_RDWR | O_EXCL, mode);
  }
}

void LocalSink::create_named(std::string name, int flags, mode_t mode) {
  descriptor_ = os::Descriptor(
      openat(folder_.descriptor(), name.c_str(), flags | O_CREAT | O_NOFOLLOW | O_CLOEXEC, mode));
  check(descriptor() >= 0, "create");
  unpublished_ = std::move(name);
}

void LocalSink::set_size(std::uint64_t size) {
  const auto type = type_of_file_system(descriptor());
  check(type.has_value(), "create");
  in_memory_ = type == TMPFS_MAGIC;
  const auto length = static_cast<off_t>(size);
  // A disk that is too full says so at once. In memory, one thread would allocate every page.
  check(in_memory_ || size == 0 ||
            uninterrupted([&] { return fallocate(descriptor(), 0, 0, length); }) == 0 ||
            errno == EOPNOTSUPP,
        "write");
  check(uninterrupted([&] { return ftruncate(descriptor(), length); }) == 0, "write");
  if (in_memory_ && size >= page_bytes) {
    mapping_ = map_whole(descriptor(), size - size % page_bytes);
  }
  if (mapping_) {
    has_huge_pages_ = make_huge_page(mapping_.get());
    let_go_of(mapping_.get());
  }
}

void LocalSink::fill(std::uint64_t offset, std::size_t size, const Filler& filler) {
  if (mapping_ && size == page_bytes && offset % size == 0) {
    std::byte* const page = mapping_.get() + offset;
    const bool is_huge = make_huge_page(page);
    if (is_huge) {
      filler(page);
    }
    let_go_of(page);
    if (is_huge) {
      return;
    }
  }
  Sink::fill(offset, size, filler);
  if (!in_memory_ && !in_place_ && size >= large_write) {
    // Only a hint that the disk may start now. `finish` reports what fails.
    static_cast<void>(sync_file_range(descriptor(), static_cast<off_t>(offset),
                                      static_cast<off_t>(size), SYNC_FILE_RANGE_WRITE));
  }
}

void LocalSink::write(std::uint64_t offset, std::string_view bytes) {
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t wrote = uninterrupted([&] {
      return pwrite(descriptor(), bytes.data() + done, bytes.size() - done,
                    static_cast<off_t>(offset + done));
    });
    check(wrote > 0, "write");
    done += static_cast<std::size_t>(wrote);
  }
}

void LocalSink::finish() {
  mapping_.reset();
  check(uninterrupted([&] { return fsync(descriptor()); }) == 0, "write");
  if (in_place_) {  // Some mounts upload a file only when it is closed.
    check(close(descriptor_.release()) == 0, "write");
  }
}

void LocalSink::publish(const std::string& name) {
  const int folder = folder_.descriptor();
  if (unpublished_.empty()) {  // A link can't replace a name.
    std::string hidden = hidden_entry(publishing_end);
    check(linkat(AT_FDCWD, path_of(descriptor()).c_str(), folder, hidden.c_str(),
                 AT_SYMLINK_FOLLOW) == 0,
          "create");
    unpublished_ = std::move(hidden);
  }
  check(in_place_ || renameat(folder, unpublished_.c_str(), folder, name.c_str()) == 0, "replace");
  unpublished_.clear();
}

}  // namespace tonnage::io
