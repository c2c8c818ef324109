#include "memory/block.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/error.hpp>

#include "core/backend.hpp"
#include "core/cleanup.hpp"
#include "memory/deferred.hpp"

namespace tonnage::memory {
namespace {

/// Past this many streams a block drops the idle ones, so that it can't collect them for ever.
constexpr std::size_t many_streams = 32;

/// If no event can be had, waiting is better than losing the block.
Event end_of(const Stream& stream) {
  Event event;
  if (!detail::attempt([&] { event = stream.record(); })) {
    stream.synchronize();
  }
  return event;
}

}  // namespace

Block::Block(std::shared_ptr<Allocator> allocator, std::size_t bytes, const Stream& stream)
    : allocator_(std::move(allocator)),
      device_(detail::resolve(allocator_->device())),
      bytes_(bytes) {
  if (bytes == 0) {
    return;
  }
  if (device_ == Device::cpu()) {
    data_ = static_cast<std::byte*>(allocator_->allocate(bytes, {}));
  } else {
    const bool on_gpu = device_.is_cuda();
    if (stream && (!on_gpu || stream.device() == device_)) {
      home_ = stream;
    } else {
      home_ = Stream::legacy(on_gpu ? device_ : Device::cuda());
      follows_legacy_ = on_gpu;
    }
    const auto allocate = [&] { return allocator_->allocate(bytes, on_gpu ? home_ : Stream()); };
    release_finished();
    try {
      data_ = static_cast<std::byte*>(allocate());
    } catch (const OutOfMemoryError&) {
      if (!release_all()) {
        throw;
      }
      data_ = static_cast<std::byte*>(allocate());
    }
  }
  if (data_ == nullptr) {
    throw OutOfMemoryError(
        fmt::format("{}: the allocator gave null for {} bytes", device_.name(), bytes));
  }
}

Block::~Block() {
  if (data_ != nullptr) {
    // If the streams' state can't be learned, losing the block is safer than reusing it.
    detail::attempt([&] { release(); });
  }
}

void Block::release() {
  if (!home_) {
    allocator_->deallocate(data_, bytes_, {});
    return;
  }
  const auto legacy = [&] { return device_.is_cuda() ? Stream::legacy(device_) : Stream(); };
  const bool ordered_at_home = device_.is_cuda() && home_.accepts_work();
  if (!ordered_at_home) {
    others_.push_back(home_);
  }
  std::vector<Event> pending;
  for (const Stream& stream : others_) {
    if (!stream.idle()) {
      pending.push_back(end_of(stream));
    }
  }
  if (pending.empty()) {
    allocator_->deallocate(data_, bytes_, ordered_at_home ? home_ : legacy());
  } else {
    if (ordered_at_home) {
      pending.push_back(end_of(home_));
    }
    defer_release(std::move(pending),
                  [allocator = allocator_, data = data_, bytes = bytes_, stream = legacy()] {
                    allocator->deallocate(data, bytes, stream);
                  });
  }
  release_finished();
}

void Block::remember(const Stream& stream) {
  if (!home_ || stream == home_) {
    return;
  }
  const std::lock_guard lock(mutex_);
  if (std::find(others_.begin(), others_.end(), stream) != others_.end()) {
    return;
  }
  if (follows_legacy_ && !home_.idle()) {
    stream.wait(home_.record());
  }
  if (others_.size() >= many_streams) {
    std::vector<Stream> busy;
    std::remove_copy_if(others_.begin(), others_.end(), std::back_inserter(busy),
                        std::mem_fn(&Stream::idle));
    others_ = std::move(busy);
  }
  others_.push_back(stream);
}

void Block::wait_for_streams() {
  if (!home_) {
    return;
  }
  std::unique_lock lock(mutex_);
  const std::vector<Stream> streams = others_;
  lock.unlock();
  home_.synchronize();
  for (const Stream& stream : streams) {
    stream.synchronize();
  }
  lock.lock();
  follows_legacy_ = false;
}

}  // namespace tonnage::memory
