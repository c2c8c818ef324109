
#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <mutex>
#include <tonnage/error.hpp>
#include <tonnage/interop/text.hpp>

#include "io/local_source.hpp"
#include "io/source.hpp"
#include "os/file.hpp"
#include "os/waiting.hpp"

namespace tonnage {

Source Source::of_bytes(std::span<const std::byte> bytes) {
  return {.name = "<bytes>",
          .size = bytes.size(),
          .read =
              [bytes](std::uint64_t offset, std::span<std::byte> dst) {
                std::ranges::copy(bytes.subspan(offset, dst.size()), dst.begin());
              },
          .is_thread_safe = true};
}

namespace io {
namespace {

/// Each call may take a lock, or cross a network.
constexpr Pace lone_reader_pace{
    .step_bytes = 2 * detail::mib, .gap_bytes = 64 * detail::kib, .is_sequential = true};

std::filesystem::path path_for(const std::string& name) {
  return name.empty() || name.starts_with('<') ? "array" : name;
}

class CallersSource final : public Source {
 public:
  explicit CallersSource(const tonnage::Source& described)
      : described_(described),
        name_(detail::printable(described.name)),
        path_(path_for(described.name)),
        version_(ask_version()) {}

  const std::string& name() const override { return name_; }
  const std::filesystem::path& path() const override { return path_; }
  std::uint64_t size() const override { return described_.size; }
  std::string version() const override { return version_; }
  Pace pace() const override { return described_.is_thread_safe ? Pace{} : lone_reader_pace; }

  void check_unchanged() const override {
    if (ask_version() != version_) {
      throw FormatError(name_ + ": the source changed after it was opened; open it again");
    }
  }

  void read(void* dst, std::size_t bytes, std::uint64_t offset) const override {
    // Unlike a file, the caller's function can't be relied on to refuse this.
    check_within(offset, bytes);
    if (!described_.is_thread_safe) {  // The job may have been cancelled while others had turns.
      os::WaitHook::poll();
    }
    if (bytes != 0) {
      const auto turn = take_turn(os::WaitHook::poll);
      described_.read(offset, {static_cast<std::byte*>(dst), bytes});
    }
  }

 private:
  /// `waiting` may throw, so that a cancelled job reads no more.
  std::unique_lock<std::timed_mutex> take_turn(void (*waiting)() = [] {}) const {
    std::unique_lock turn(mutex_, std::defer_lock);
    // ThreadSanitizer doesn't see a wait by the steady clock.
    while (!described_.is_thread_safe &&
           !turn.try_lock_until(std::chrono::system_clock::now() + os::poll_interval)) {
      waiting();
    }
    return turn;
  }

  std::string ask_version() const {
    const auto turn = take_turn();
    return described_.version ? described_.version() : std::string();
  }

  mutable std::timed_mutex mutex_;
  tonnage::Source described_;
  std::string name_;
  std::filesystem::path path_;
  std::string version_;
};

}  // namespace

SourcePtr open_callers(const tonnage::Source& described) {
  const std::string name = detail::printable(described.name);
  if (described.descriptor >= 0) {
    std::filesystem::path path = path_for(described.name);
    os::Descriptor own(fcntl(described.descriptor, F_DUPFD_CLOEXEC, 0));
    if (own.get() < 0) {
      throw SystemError(name, errno);
    }
    return local_source(os::File(std::move(own), name, std::move(path)));
  }
  if (!described.read) {
    throw ValueError(name + ": a source needs a function that reads, or a descriptor");
  }
  if (described.size > max_source_bytes) {
    throw ValueError(fmt::format("{}: a source can't have {} bytes", name, described.size));
  }
  return std::make_shared<CallersSource>(described);
}

}  // namespace io
}  // namespace tonnage
