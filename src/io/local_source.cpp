#include "io/local_source.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <tonnage/interop/sizes.hpp>
#include <vector>

#include "os/file.hpp"
#include "os/page_buffers.hpp"
#include "os/page_cache.hpp"

namespace tonnage::io {
namespace {

/// A smaller job isn't worth the question whether its bytes are cached.
constexpr std::size_t least_cold_bytes = 4 * detail::mib;
/// Skipping stops the kernel's read-ahead, so even long gaps are read.
constexpr Pace disk_pace{.step_bytes = detail::mib, .gap_bytes = 128 * detail::kib, .waits = true};

/// Leaves the bytes in the page cache, for the next load.
class ColdSource final : public Wrapper {
 public:
  ColdSource(const Source& cached, const Demand& demand)
      : Wrapper(borrowed(cached)),
        is_dense_(demand.bytes >= demand.range.size() / 2),
        first_page_(demand.range.begin / detail::page_bytes),
        cached_(detail::divide_up(demand.range.end, detail::page_bytes) - first_page_) {}

  Pace pace() const override { return disk_pace; }

  void read(void* dst, std::size_t bytes, std::uint64_t offset) const override {
    if (is_dense_) {  // Otherwise much of each huge page would be read for nothing.
      for (std::uint64_t page = offset / detail::page_bytes;
           page * detail::page_bytes < offset + bytes; ++page) {
        std::call_once(cached_.at(page - first_page_), [&] {
          os::cache_huge_page(*inner().local_file(), page * detail::page_bytes);
        });
      }
    }
    inner().read(dst, bytes, offset);
  }

 private:
  bool is_dense_;
  std::uint64_t first_page_;
  mutable std::vector<std::once_flag> cached_;
};

class DirectSource final : public Wrapper {
 public:
  /// Opens the file by its descriptor, as the name may be another file's by now. Throws SystemError
  /// if the file system has no direct reads.
  DirectSource(const Source& cached, os::PageBuffers& buffers)
      : Wrapper(borrowed(cached)),
        direct_(fmt::format("/proc/self/fd/{}", cached.local_file()->descriptor()),
                O_RDONLY | O_DIRECT),
        buffers_(buffers) {}

  Pace pace() const override { return disk_pace; }

  void read(void* dst, std::size_t bytes, std::uint64_t offset) const override {
    auto* const data = static_cast<std::byte*>(dst);
    std::size_t done = 0;
    if (bytes >= least_direct_bytes) {
      buffers_.lend([&](std::byte* buffer) {
        for (std::size_t got = 1; done < bytes && got != 0; done += got) {
          got = read_step(data + done, std::min(disk_pace.step_bytes, bytes - done), offset + done,
                          buffer);
        }
      });
    }
    inner().read(data + done, bytes - done, offset + done);  // It names the cause of a failure.
  }

 private:
  static constexpr std::size_t least_direct_bytes = 64 * detail::kib;
  static constexpr std::size_t alignment = 4 * detail::kib;

  /// Returns how many of the bytes it got.
  std::size_t read_step(std::byte* dst, std::size_t bytes, std::uint64_t offset,
                        std::byte* buffer) const {
    const std::size_t lead = offset % alignment;
    const ssize_t count =
        pread(direct_.descriptor(), buffer, detail::round_up(lead + bytes, alignment),
              static_cast<off_t>(offset - lead));
    const std::size_t got =
        std::clamp<std::size_t>(std::max<ssize_t>(count, 0), lead, lead + bytes) - lead;
    std::memcpy(dst, buffer + lead, got);
    return got;
  }

  os::File direct_;
  os::PageBuffers& buffers_;
};

class LocalSource final : public Source {
 public:
  explicit LocalSource(os::File file) : file_(std::move(file)) {}

  const std::string& name() const override { return file_.name(); }
  const std::filesystem::path& path() const override { return file_.path(); }
  std::uint64_t size() const override { return file_.size(); }
  std::string version() const override {
    return fmt::format("{} {}.{:09}", size(), file_.modified().tv_sec, file_.modified().tv_nsec);
  }
  void check_unchanged() const override { file_.check_unchanged(); }
  const os::File* local_file() const override { return &file_; }

  void read(void* dst, std::size_t bytes, std::uint64_t offset) const override {
    file_.read(dst, bytes, offset);
  }

  SourcePtr will_need(const Demand& demand, const ReadMode& mode) const override {
    if (demand.bytes < least_cold_bytes || !os::is_cold(file_, demand.samples)) {
      return borrowed(*this);
    }
    try {
      if (mode.direct != nullptr) {
        return std::make_shared<DirectSource>(*this, *mode.direct);
      }
    } catch (const SystemError&) {  // NOLINT(*-empty-catch): the cache serves instead.
    }
    return std::make_shared<ColdSource>(*this, demand);
  }

 private:
  os::File file_;
};

}  // namespace

SourcePtr open_local(const std::filesystem::path& path) { return local_source(os::File(path)); }

SourcePtr local_source(os::File file) { return std::make_shared<LocalSource>(std::move(file)); }

}  // namespace tonnage::io
