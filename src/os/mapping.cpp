#include "os/mapping.hpp"

#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <tonnage/error.hpp>
#include <tonnage/interop/dtype_traits.hpp>
#include <tonnage/interop/text.hpp>

namespace tonnage::os {
namespace {

[[noreturn]] void fail_on(const File& file, int error, std::string_view doing) {
  throw SystemError(fmt::format("{}: can't {}", file.name(), doing), error, file.path());
}

}  // namespace

std::size_t size_within(const File& file, const FileRange& range) {
  if (range.offset > file.size()) {
    throw ValueError(fmt::format("{}: offset {} is beyond the file's {} bytes", file.name(),
                                 range.offset, file.size()));
  }
  const std::size_t bytes = file.size() - range.offset;
  const std::size_t element = element_size(range.dtype);
  if (range.size && *range.size > bytes / element) {
    throw ValueError(
        fmt::format("{}: the file is too short: from offset {} it has {} bytes, too "
                    "few for {} elements of {}",
                    file.name(), range.offset, bytes, *range.size, name(range.dtype)));
  }
  if (!range.size && bytes % element != 0) {
    throw ValueError(
        fmt::format("{}: its {} bytes from offset {} are not a whole number of {} "
                    "elements; give a size",
                    file.name(), bytes, range.offset, name(range.dtype)));
  }
  return range.size.value_or(bytes / element);
}

Mapping::Mapping(const std::filesystem::path& path, const FileRange& range, bool shared)
    : Mapping(range) {
  const std::string shown = checked_name(path);
  if (const std::size_t alignment = detail::traits(range.dtype).part_size;
      range.offset % alignment != 0) {
    throw ValueError(fmt::format("{}: offset {} is not aligned to the {} bytes that {} needs",
                                 shown, range.offset, alignment, name(range.dtype)));
  }
  if (!shared || !range.size) {
    range_.size = size_within(file_.emplace(path, shared ? O_RDWR : O_RDONLY), range);
  } else if (range.offset > detail::max_bytes - bytes()) {
    throw ValueError(fmt::format("{}: the range ends beyond the limit of 2^63 - 1 bytes", shown));
  } else {
    open_to_grow(path);
  }
  map(*file_, shared);
  shared ? reserve_space() : file_.reset();
}

Mapping::Mapping(const File& file) : range_{DType::uint8, 0, file.size()} { map(file, false); }

Mapping::Mapping(std::size_t bytes) : range_{DType::uint8, 0, bytes} {
  Descriptor descriptor(memfd_create("tonnage", MFD_CLOEXEC));
  if (descriptor.get() < 0) {
    throw SystemError("can't make shared memory", errno);
  }
  map(file_.emplace(std::move(descriptor), "shared memory"), true);
  reserve_space();
}

Mapping::Mapping(int descriptor, const FileRange& range) : range_(range) {
  range_.size = size_within(file_.emplace(Descriptor::copy_of(descriptor), "shared memory"), range);
  map(*file_, true);
}

Mapping::~Mapping() {
  // The error that led here is the one to report.
  if (!undo_.created.empty()) {
    std::ignore = unlink(undo_.created.c_str());
  } else if (undo_.grown) {
    std::ignore = ftruncate(file_->descriptor(), static_cast<off_t>(file_->size()));
  }
}

void Mapping::open_to_grow(std::filesystem::path path) {
  if (Descriptor made(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
      made.get() >= 0) {
    undo_.created = std::move(path);
    file_.emplace(std::move(made), checked_name(undo_.created), undo_.created);
  } else if (errno == EEXIST) {
    file_.emplace(path, O_RDWR | O_CREAT);  // A link may point to a file that is yet to be made.
    undo_.grown = file_->size() < offset() + bytes();
  } else {
    fail_at(path, errno);
  }
}

void Mapping::map(const File& file, bool shared) {
  if (bytes() == 0) {
    return;
  }
  lead_ = offset() % static_cast<std::size_t>(getpagesize());
  // Without MAP_NORESERVE, a private mapping couldn't be larger than the memory.
  void* const pages = mmap(nullptr, lead_ + bytes(), PROT_READ | PROT_WRITE,
                           shared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE, file.descriptor(),
                           static_cast<off_t>(offset() - lead_));
  if (pages == MAP_FAILED) {  // NOLINT(*-int-to-ptr)
    fail_on(file, errno, "map it");
  }
  pages_ = {static_cast<std::byte*>(pages), {lead_ + bytes()}};
}

/// A write to a hole on a full disk would be a SIGBUS.
void Mapping::reserve_space() {
  const auto size = static_cast<off_t>(bytes());
  if (const int error =
          size != 0 ? posix_fallocate(descriptor(), static_cast<off_t>(offset()), size) : 0) {
    fail_on(*file_, error, fmt::format("reserve {} on the disk", detail::format_bytes(bytes())));
  }
}

void Mapping::flush() const {
  if (pages_ && msync(pages_.get(), lead_ + bytes(), MS_SYNC) != 0) {
    fail_on(file_.value(), errno, "flush it");
  }
}

}  // namespace tonnage::os
