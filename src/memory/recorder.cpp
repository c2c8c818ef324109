#include <fmt/format.h>

#include <cerrno>
#include <cstdio>
#include <mutex>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/tools.hpp>
#include <unordered_map>

#include "memory/observer.hpp"
#include "os/file.hpp"

namespace tonnage {
namespace {

class Recorder final : public memory::Observer<RecordingAllocator> {
 public:
  Recorder(std::shared_ptr<Allocator> upstream, const std::filesystem::path& path)
      : Observer(std::move(upstream)),
        path_(path),
        file_(std::fopen(path.c_str(), "we"), &std::fclose) {
    if (!file_ || std::fputs("op,id,bytes\n", file_.get()) < 0) {
      os::fail_at(path_, errno);
    }
  }

  void flush() override {
    const std::lock_guard lock(mutex_);
    if (error_ == 0 && std::fflush(file_.get()) != 0) {
      error_ = errno;
    }
    if (error_ != 0) {
      os::fail_at(path_, error_, "the trace is incomplete");
    }
  }

 private:
  void changed(void* data, std::size_t bytes, std::size_t new_bytes) noexcept override {
    const std::lock_guard lock(mutex_);
    const auto write = [&] {
      if (const auto old = ids_.extract(data)) {
        fmt::print(file_.get(), "f,{},{}\n", old.mapped(), bytes);
      }
      if (new_bytes != 0) {
        fmt::print(file_.get(), "a,{},{}\n", ids_[data] = next_id_++, new_bytes);
      }
    };
    errno = 0;
    if (error_ == 0 && !detail::attempt(write)) {
      error_ = errno != 0 ? errno : ENOMEM;
    }
  }

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  std::mutex mutex_;
  std::unordered_map<void*, std::size_t> ids_;
  std::size_t next_id_ = 0;
  int error_ = 0;
};

}  // namespace

std::shared_ptr<RecordingAllocator> RecordingAllocator::create(std::shared_ptr<Allocator> upstream,
                                                               const std::filesystem::path& path) {
  detail::refuse_text_over_checkpoint(path);
  return std::make_shared<Recorder>(std::move(upstream), path);
}

}  // namespace tonnage
