#include "memory/shared.hpp"

#include <fmt/format.h>

#include <optional>
#include <tonnage/error.hpp>
#include <tonnage/pinning.hpp>
#include <tonnage/pool.hpp>

#include "core/backend.hpp"
#include "core/cleanup.hpp"
#include "core/sizes.hpp"
#include "core/text.hpp"

namespace tonnage::memory {
namespace {

class SharedFile final : public Shared {
 public:
  SharedFile(std::shared_ptr<const cpu::Mapping> mapping, Device device)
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
  std::shared_ptr<const cpu::Mapping> mapping_;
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
      descriptor_ = cpu::Descriptor::copy_of(*descriptor);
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
    descriptor_ = cpu::Descriptor(detail::backend().map_shareable(data_, bytes_, device_));
    return mapped_ = descriptor_.get() >= 0;
  }

  int device_;
  std::size_t bytes_;
  void* data_ = nullptr;
  bool mapped_ = false;
  cpu::Descriptor descriptor_;
};

}  // namespace

std::shared_ptr<const Shared> new_shared(Device device, std::size_t bytes) {
  if (device.is_cuda()) {
    return std::make_shared<SharedPages>(device.index(), bytes, std::nullopt);
  }
  return std::make_shared<SharedFile>(std::make_shared<cpu::Mapping>(bytes), device);
}

std::shared_ptr<const Shared> open_shared(Device device, int descriptor, std::uint64_t offset,
                                          std::size_t bytes) {
  if (device.is_cuda()) {
    return std::make_shared<SharedPages>(device.index(), bytes, descriptor);
  }
  return shared_file(
      std::make_shared<cpu::Mapping>(descriptor, cpu::FileRange{DType::uint8, offset, bytes}));
}

std::shared_ptr<const Shared> shared_file(std::shared_ptr<const cpu::Mapping> mapping) {
  return std::make_shared<SharedFile>(std::move(mapping), Device::cpu());
}

}  // namespace tonnage::memory
