#include "memory/block.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tonnage/error.hpp>

#include "core/cleanup.hpp"
#include "core/stream_state.hpp"
#include "memory/deferred.hpp"
#include "memory/growth.hpp"

namespace tonnage::memory {
namespace {

using detail::capturing;
using detail::Fence;

/// Past this many streams a block drops the idle ones, so that it can't collect them for ever.
constexpr std::size_t many_streams = 32;

/// The stream to give the allocator of a block whose work is all done.
Stream stream_for_allocator(Device device, const Stream& home) {
  if (!device.is_cuda()) {
    return {};
  }
  return home.accepts_work() && !capturing(home) ? home : Stream::legacy(device);
}

/// Blocks that wait to be freed may hold what is missing. A pool has looked there itself, but
/// other allocators can't.
template <class Request>
auto with_deferred_blocks(Device device, const Request& request) {
  try {
    return request();
  } catch (const OutOfMemoryError&) {
    if (device == Device::cpu() || !wait_and_release()) {
      throw;
    }
    return request();
  }
}

}  // namespace

Block::Block(std::shared_ptr<Allocator> allocator, std::size_t bytes, const Stream& stream,
             Room room)
    : allocator_(std::move(allocator)),
      device_(detail::resolve(allocator_->device())),
      bytes_(bytes) {
  if (bytes == 0 && room.bytes == 0) {
    return;
  }
  if (device_ != Device::cpu()) {
    const bool on_gpu = device_.is_cuda();
    if (stream && (!on_gpu || stream.device() == device_)) {
      home_ = stream;
      if (capturing(stream)) {
        graphs_.push_back(Fence::of_graph(stream));
      }
    } else {
      home_ = Stream::legacy(on_gpu ? device_ : Device::cuda());
      follows_legacy_ = on_gpu;
    }
    release_some_finished();
  }
  with_deferred_blocks(device_, [&] { allocate(room); });
}

void Block::allocate(Room room) {
  const Stream none;
  const Stream& stream = device_.is_cuda() ? home_ : none;
  std::size_t bytes = std::max<std::size_t>(bytes_, 1);
  void* data =
      room.bytes > bytes ? allocator_->allocate_growable(bytes, room.bytes, stream) : nullptr;
  if (data != nullptr) {
    room_bytes_ = room.bytes;
  } else {
    bytes = room.promised ? std::max(bytes, room.bytes) : bytes;
    data = allocator_->allocate(bytes, stream);
  }
  if (data == nullptr) {
    throw OutOfMemoryError(
        fmt::format("{}: the allocator gave null for {} bytes", device_.name(), bytes));
  }
  data_ = static_cast<std::byte*>(data);
  bytes_ = bytes;
  promised_bytes_ = room.promised ? room.bytes : 0;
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
  detail::backend();  // Throws after a fork, when the allocator's locks may be held for good.
  std::vector<Fence> fences = std::move(graphs_);
  const bool captured = home_.accepts_work() && capturing(home_);
  if (captured) {
    detail::attempt([&] { fences.push_back(Fence::of_graph(home_)); });
  }
  for (const Stream& stream : others_) {
    fences.emplace_back(stream);
  }
  if (device_.is_cuda() && home_.accepts_work() && !captured &&
      std::all_of(fences.begin(), fences.end(), std::mem_fn(&Fence::passed))) {
    allocator_->deallocate(data_, bytes_, home_);
  } else {
    fences.emplace_back(home_);
    release_after(std::move(fences), [allocator = allocator_, data = data_, bytes = bytes_,
                                      device = device_, home = home_] {
      allocator->deallocate(data, bytes, stream_for_allocator(device, home));
    });
  }
  release_some_finished();
}

void Block::remember(const Stream& stream) {
  if (!home_) {
    return;
  }
  const bool captured = stream.accepts_work() && capturing(stream);
  if (stream == home_ && !captured) {
    return;
  }
  std::unique_lock lock(mutex_);
  if (captured) {
    const Fence graph = Fence::of_graph(stream);
    std::erase_if(graphs_, [&](Fence& each) { return each.is_same_graph(graph) || each.passed(); });
    graphs_.push_back(graph);
  }
  if (stream == home_ || std::find(others_.begin(), others_.end(), stream) != others_.end()) {
    return;
  }
  if (follows_legacy_ && !captured && !capturing(home_) && !home_.idle()) {
    stream.wait(home_.record());
  }
  if (others_.size() >= many_streams) {
    std::vector<Stream> busy;
    std::copy_if(others_.begin(), others_.end(), std::back_inserter(busy),
                 [](const Stream& each) { return !Fence(each).passed(); });
    others_ = std::move(busy);
  }
  others_.push_back(stream);
  if (follows_legacy_ && captured) {  // A graph can't wait for work outside it.
    lock.unlock();
    Fence(home_).wait();
  }
}

void Block::wait_for_streams() {
  if (!home_) {
    return;
  }
  const auto wait = [](const Stream& stream) {
    if (!Fence(stream).wait()) {
      throw StateError(
          "a call without a stream can't use this storage while one of its streams is being "
          "captured in a CUDA graph; give the call a stream");
    }
  };
  wait(home_);
  std::unique_lock lock(mutex_);
  follows_legacy_ = false;
  const std::vector<Stream> streams = others_;
  lock.unlock();
  std::for_each(streams.begin(), streams.end(), wait);
}

bool Block::is_in_a_graph() {
  const std::lock_guard lock(mutex_);
  return !std::all_of(graphs_.begin(), graphs_.end(), std::mem_fn(&Fence::passed));
}

bool Block::promise(std::size_t bytes) {
  if (bytes > std::max(bytes_, room_bytes_)) {
    return false;
  }
  promised_bytes_ = std::max(promised_bytes_, bytes);
  return true;
}

bool Block::resize_in_place(std::size_t bytes, const Stream& stream) {
  if (bytes <= bytes_) {
    return promised_bytes_ != 0 || (bytes_ >= large_block_bytes && bytes >= bytes_ / 2);
  }
  if (data_ == nullptr) {
    return false;
  }
  const Stream owner = stream_for_allocator(device_, home_);
  if (!with_deferred_blocks(device_,
                            [&] { return allocator_->grow(data_, bytes_, bytes, owner); })) {
    if (bytes <= promised_bytes_) {
      throw StateError("the allocator won't grow a block into the addresses that it set aside");
    }
    return false;
  }
  bytes_ = bytes;
  // Outside its own room, the new part may be another block's, with work on it still queued.
  if (owner && owner != stream && bytes > room_bytes_) {
    if (stream) {
      stream.wait(owner.record());
    } else {
      Fence(owner).wait();
    }
  }
  return true;
}

}  // namespace tonnage::memory
