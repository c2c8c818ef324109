#include <fmt/format.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <tonnage/allocator.hpp>
#include <tonnage/error.hpp>

#include "core/backend.hpp"
#include "core/cleanup.hpp"
#include "core/text.hpp"
#include "cpu/pages.hpp"
#include "memory/pinned_pages.hpp"

namespace tonnage {
namespace {

using detail::backend;
using detail::format_bytes;

class HostAllocator final : public Allocator {
 public:
  Device device() const override { return Device::cpu(); }

  void* allocate(std::size_t bytes, const Stream& /*stream*/) override {
    if (bytes >= cpu::huge_page_bytes) {
      return cpu::map_pages(bytes);
    }
    void* const data = std::aligned_alloc(64, detail::round_up(bytes, 64));
    if (data == nullptr) {
      throw OutOfMemoryError(fmt::format("cpu: can't allocate {}", format_bytes(bytes)));
    }
    return data;
  }

  void deallocate(void* data, std::size_t bytes, const Stream& /*stream*/) noexcept override {
    if (bytes >= cpu::huge_page_bytes) {
      cpu::unmap_pages(data, bytes);
    } else {
      std::free(data);
    }
  }
};

class PinnedAllocator final : public Allocator {
 public:
  Device device() const override { return Device::pinned(); }

  void* allocate(std::size_t bytes, const Stream& /*stream*/) override {
    return memory::map_pinned(bytes, gpu_);
  }

  void deallocate(void* data, std::size_t bytes, const Stream& /*stream*/) noexcept override {
    memory::unmap_pinned(data, bytes, gpu_);
  }

 private:
  int gpu_ = backend().current_device();
};

class GpuAllocator final : public Allocator {
 public:
  explicit GpuAllocator(Device device) : device_(device) {}

  Device device() const override { return device_; }

  void* allocate(std::size_t bytes, const Stream& stream) override {
    const int index = device_.index();
    void* const data = backend().allocate(bytes, ordered_on(stream));
    if (data == nullptr) {
      throw OutOfMemoryError(fmt::format("{}: can't allocate {}: {} free of {}", device_.name(),
                                         format_bytes(bytes),
                                         format_bytes(backend().free_bytes(index)),
                                         format_bytes(backend().info(index).memory_bytes)));
    }
    return data;
  }

  void deallocate(void* data, std::size_t /*bytes*/, const Stream& stream) noexcept override {
    detail::attempt([&] { backend().deallocate(data, ordered_on(stream)); });
  }

 private:
  detail::StreamRef ordered_on(const Stream& stream) const {
    return {device_.index(), stream ? stream.handle() : detail::legacy_handle};
  }

  Device device_;
};

}  // namespace

// The allocators are never destroyed, so that global storages can be freed during exit.
std::shared_ptr<Allocator> default_allocator(Device device) {
  using Pointer = std::shared_ptr<Allocator>;
  device = detail::resolve(device);
  if (device == Device::cpu()) {
    static const auto* const host = new Pointer(std::make_shared<HostAllocator>());
    return *host;
  }
  static std::mutex mutex;
  static auto* const by_index = new std::map<int, Pointer>;
  const std::lock_guard lock(mutex);
  Pointer& allocator = (*by_index)[device.index()];
  if (!allocator) {
    allocator = device.is_cuda() ? Pointer(std::make_shared<GpuAllocator>(device))
                                 : std::make_shared<PinnedAllocator>();
  }
  return allocator;
}

}  // namespace tonnage
