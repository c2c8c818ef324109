#include "memory/shared.hpp"

#include <fmt/format.h>

#include <mutex>
#include <optional>
#include <random>
#include <tonnage/error.hpp>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/text.hpp>
#include <tonnage/pinning.hpp>
#include <tonnage/pool.hpp>
#include <unordered_map>

#include "core/backend.hpp"
#include "core/fork.hpp"

namespace tonnage::memory {
namespace {

class SharedFile final : public Shared {
 public:
  SharedFile(std::shared_ptr<const os::Mapping> mapping, Device device)
      : mapping_(std::move(mapping)) {
    if (device == Device::pinned()) {
      pinning_.emplace(mapping_->span());
    }
  }

  Span span() const override {
    const Span all = pinning_ ? pinning_->span() : mapping_->span();
    return {all.writable_data(), all.nbytes(), DType::uint8, all.device()};
  }
  std::uint64_t offset() const override { return mapping_->offset(); }
  int descriptor() const override { return mapping_->descriptor(); }
  void flush() const override { mapping_->flush(); }

 private:
  std::shared_ptr<const os::Mapping> mapping_;
  std::optional<Pinning> pinning_;
};

/// One handle of its own, because a descriptor stands for a whole handle.
class SharedPages final : public Shared {
 public:
  /// Without `descriptor`, the pages are new.
  SharedPages(int device, std::size_t bytes, std::optional<int> descriptor)
      : SharedPages(device, bytes) {
    detail::Backend& gpus = detail::backend();
    data_ = gpus.reserve(bytes_, device);
    if (data_ != nullptr && descriptor) {
      descriptor_ = os::Descriptor::copy_of(*descriptor);
      mapped_ = gpus.map_shared(data_, bytes_, descriptor_.get(), device);
    } else if (data_ != nullptr && !map_new()) {
      default_pool(Device::cuda(device))->trim();
      map_new();
    }
    if (!mapped_) {
      throw OutOfMemoryError(fmt::format("cuda:{}: can't map {} of shared memory: {} free", device,
                                         detail::format_bytes(bytes_),
                                         detail::format_bytes(gpus.free_bytes(device))));
    }
  }

  ~SharedPages() override {
    detail::attempt([&] {
      if (mapped_) {
        detail::backend().unmap(data_, bytes_, device_);
      }
      if (data_ != nullptr) {
        detail::backend().unreserve(data_, bytes_, device_);
      }
    });
  }

  Span span() const override { return {data_, bytes_, DType::uint8, Device::cuda(device_)}; }
  int descriptor() const override { return descriptor_.get(); }

 private:
  // Delegating to this makes the destructor run if the other throws.
  SharedPages(int device, std::size_t bytes)
      : device_(device),
        bytes_(detail::round_up(std::max<std::size_t>(detail::checked_bytes(bytes), 1),
                                detail::page_bytes)) {}

  bool map_new() {
    descriptor_ = os::Descriptor(detail::backend().map_shareable(data_, bytes_, device_));
    return mapped_ = descriptor_.get() >= 0;
  }

  int device_;
  std::size_t bytes_;
  void* data_ = nullptr;
  bool mapped_ = false;
  os::Descriptor descriptor_;
};

struct Published {
  void add(std::uint64_t name, const std::shared_ptr<const Shared>& memory) {
    by_name[name] = memory;
    if (by_name.size() > 2 * alive) {
      std::erase_if(by_name, [](const auto& entry) { return entry.second.expired(); });
      alive = by_name.size();
    }
  }

  std::mutex mutex;
  std::unordered_map<std::uint64_t, std::weak_ptr<const Shared>> by_name;
  std::size_t alive = 0;  // When they were last counted.
};

Published& published() { return detail::kept_across_forks<Published>(); }

}  // namespace

std::shared_ptr<const Shared> new_shared(Device device, std::size_t bytes) {
  if (device.is_cuda()) {
    return std::make_shared<SharedPages>(device.index(), bytes, std::nullopt);
  }
  return std::make_shared<SharedFile>(std::make_shared<os::Mapping>(bytes), device);
}

std::uint64_t Shared::publish() const {
  const std::lock_guard lock(published().mutex);
  if (name_ == 0) {
    std::random_device random;
    const auto name = std::uniform_int_distribution<std::uint64_t>(1)(random);
    published().add(name, shared_from_this());
    name_ = name;
  }
  return name_;
}

std::shared_ptr<const Shared> open_shared(std::uint64_t name, Device device, int descriptor,
                                          std::uint64_t offset, std::size_t bytes) {
  const std::lock_guard lock(published().mutex);
  std::shared_ptr<const Shared> memory = published().by_name[name].lock();
  if (!memory) {
    const os::FileRange range{DType::uint8, offset, bytes};
    memory = device.is_cuda() ? std::make_shared<SharedPages>(device.index(), bytes, descriptor)
                              : shared_file(std::make_shared<os::Mapping>(descriptor, range));
    memory->name_ = name;
    published().add(name, memory);
  }
  return memory;
}

std::shared_ptr<const Shared> shared_file(std::shared_ptr<const os::Mapping> mapping) {
  return std::make_shared<SharedFile>(std::move(mapping), Device::cpu());
}

}  // namespace tonnage::memory
