#include "memory/block.hpp"

#include <algorithm>
#include <tonnage/error.hpp>
#include <tonnage/interop/cleanup.hpp>
#include <tonnage/interop/tools.hpp>
#include <typeinfo>

#include "core/stream_state.hpp"
#include "memory/deferred.hpp"
#include "memory/growth.hpp"
#include "memory/pool.hpp"

namespace tonnage::memory {
namespace {

using detail::capturing;
using detail::Fence;
using detail::Fences;

/// At each multiple of this many streams, a block drops those that are done with it.
constexpr std::size_t many_streams = 32;

/// The stream to give the allocator of a block whose work is all done.
Stream stream_for_allocator(Device device, const Stream& home) {
  if (!device.is_cuda()) {
    return {};
  }
  return home.accepts_work() && !capturing(home) ? home : Stream::legacy(device);
}

/// A dynamic_cast would take as long as the pool does.
PagePool* as_pool(Allocator& allocator) {
  return typeid(allocator) == typeid(PagePool) ? static_cast<PagePool*>(&allocator) : nullptr;
}

/// Blocks that wait to be freed may hold what is missing. A pool has looked there itself, but
/// other allocators can't.
template <class Request>
auto with_deferred_blocks(const Allocator& allocator, const Request& request) {
  try {
    return request();
  } catch (const OutOfMemoryError&) {
    if (allocator.device() == Device::cpu() || dynamic_cast<const Pool*>(&allocator) != nullptr ||
        !wait_and_release()) {
      throw;
    }
    return request();
  }
}

}  // namespace

bool Call::is_captured() {
  if (!captured_) {
    captured_ = stream_.accepts_work() && capturing(stream_);
  }
  return *captured_;
}

void Call::follow(const Stream& other) {
  const std::uint64_t id = detail::state_of(other).id;
  std::uint64_t& followed = followed_.at(id % followed_.size());
  if (followed == id) {
    return;
  }
  if (!stream_) {
    if (!Fence(other).wait()) {
      throw StateError(
          "a call without a stream can't use this storage while one of its streams is being "
          "captured in a CUDA graph; give the call a stream");
    }
  } else if (is_captured()) {  // A graph can't wait for work outside it.
    Fence(other).wait();
  } else if (!capturing(other) && !other.idle()) {
    stream_.wait(other.record());
  }
  followed = id;
}

Block::Block(std::shared_ptr<Allocator> allocator, std::size_t bytes, const Stream& stream,
             Room room)
    : allocator_(std::move(allocator)),
      device_(detail::resolve(allocator_->device())),
      gpu_pool_(device_.is_cuda() ? as_pool(*allocator_) : nullptr),
      bytes_(bytes) {
  if (bytes == 0 && room.bytes == 0) {
    return;
  }
  choose_home(stream);
  const Stream none;
  const detail::Uncaptured asked(home_ == stream && graphs_.empty() ? home_ : none);
  with_deferred_blocks(*allocator_, [&] { allocate(room); });
  is_graphs_own_ =
      !graphs_.empty() && device_.is_cuda() && dynamic_cast<Pool*>(allocator_.get()) != nullptr;
}

void Block::adopt(const Span& memory, std::function<void(void*)> deleter, const Stream& stream) {
  choose_home(stream);
  data_ = static_cast<std::byte*>(const_cast<void*>(memory.data()));
  bytes_ = memory.nbytes();
  deleter_ = std::move(deleter);
}

bool Block::take_ready(std::size_t bytes, const Stream& stream) {
  if (gpu_pool_ == nullptr || bytes == 0) {
    return false;
  }
  Stream home = stream ? stream : Stream::legacy(device_);
  data_ = gpu_pool_->take_from_shelf(bytes, home);
  if (data_ == nullptr) {
    return false;
  }
  bytes_ = bytes;
  home_ = std::move(home);
  follows_home_ = !stream;
  return true;
}

void Block::choose_home(const Stream& stream) {
  if (device_ == Device::cpu()) {
    return;
  }
  const bool on_gpu = device_.is_cuda();
  if (stream && (!on_gpu || stream.device() == device_)) {
    home_ = stream;
    if (capturing(stream)) {
      graphs_.push_back(Fence::of_graph(stream));
    }
  } else {
    home_ = Stream::legacy(on_gpu ? device_ : Device::cuda());
    follows_home_ = on_gpu;
  }
  release_some_finished();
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
    data = detail::unless_null(allocator_->allocate(bytes, stream), bytes, *allocator_);
  }
  data_ = static_cast<std::byte*>(data);
  bytes_ = bytes;
  promised_bytes_ = room.promised ? room.bytes : 0;
}

Block::~Block() {
  if (data_ != nullptr || deleter_) {
    // If the streams' state can't be learned, losing the block is safer than reusing it.
    detail::attempt([&] { release(); });
  }
}

void Block::release() {
  if (!home_) {
    deleter_ ? deleter_(data_) : allocator_->deallocate(data_, bytes_, {});
    return;
  }
  detail::backend();  // Throws after a fork, when the allocator's locks may be held for good.
  bool shelved = false;
  if (gpu_pool_ != nullptr && !deleter_ && others_.empty() && graphs_.empty()) {
    detail::attempt([&] { shelved = gpu_pool_->put_on_shelf(data_, bytes_, home_); });
  }
  if (is_graphs_own_ && others_.empty()) {
    allocator_->deallocate(data_, bytes_, home_);
  } else if (!shelved) {
    release_after_its_work();
  }
  release_some_finished();
}

void Block::release_after_its_work() {
  Fences fences = std::move(graphs_);
  bool captured = true;  // If the stream can't be asked, the block waits for a fence.
  detail::attempt([&] {
    captured = home_.accepts_work() && capturing(home_);
    if (captured) {
      fences.push_back(Fence::of_graph(home_));
    }
  });
  for (const Use& use : others_) {
    fences.emplace_back(use.stream);
  }
  if (deleter_) {
    fences.emplace_back(home_);
    release_after(std::move(fences),
                  [deleter = std::move(deleter_), data = data_] { deleter(data); });
  } else if (device_.is_cuda() && home_.accepts_work() && !captured &&
             detail::have_passed(fences)) {
    const detail::Uncaptured asked(home_);
    allocator_->deallocate(data_, bytes_, home_);
  } else {
    fences.emplace_back(home_);
    release_after(std::move(fences), [allocator = allocator_, data = data_, bytes = bytes_,
                                      device = device_, home = home_] {
      allocator->deallocate(data, bytes, stream_for_allocator(device, home));
    });
  }
}

void Block::remember(Call& call, bool declared) {
  const Stream& stream = call.stream();
  if (!home_ || (stream == home_ && !call.is_captured())) {
    return;
  }
  std::unique_lock lock(mutex_);
  if (call.is_captured()) {
    const Fence graph = Fence::of_graph(stream);
    is_graphs_own_ = is_graphs_own_ && graphs_.front().is_same_graph(graph);
    std::erase_if(graphs_, [&](Fence& each) { return each.is_same_graph(graph) || each.passed(); });
    graphs_.push_back(graph);
  }
  const auto known = std::find_if(others_.begin(), others_.end(),
                                  [&](const Use& use) { return use.stream == stream; });
  if (known != others_.end()) {
    known->declared = known->declared || declared;
    return;
  }
  if (stream == home_) {
    return;
  }
  if (follows_home_) {
    lock.unlock();
    call.follow(home_);
    lock.lock();
  }
  if (!others_.empty() && others_.size() % many_streams == 0) {
    std::erase_if(others_, [](const Use& use) {
      return (!use.declared || detail::state_of(use.stream).forgotten) &&
             Fence(use.stream).passed();
    });
  }
  others_.push_back({stream, declared});
}

void Block::wait_for_streams(Call& call) {
  // A forked child has no streams to wait for, and uses pinned memory as the host's.
  if (!home_ || (device_ == Device::pinned() && !detail::attempt(detail::backend))) {
    return;
  }
  std::unique_lock lock(mutex_);
  const bool followed_home = follows_home_;
  const std::vector<Use> uses = others_;
  lock.unlock();
  // The call itself follows the legacy stream of each GPU that it touches.
  if (followed_home || !device_.is_cuda() ||
      detail::state_of(home_).ref.handle != detail::legacy_handle) {
    call.follow(home_);
  }
  if (followed_home) {
    lock.lock();
    follows_home_ = false;
    lock.unlock();
  }
  for (const Use& use : uses) {
    call.follow(use.stream);
  }
}

void Block::hand_over(const Stream& consumer) {
  Call call(consumer);
  for (const Stream& stream : streams()) {
    if (stream != consumer) {
      call.follow(stream);
    }
  }
  remember(call, true);
}

void Block::move_home(const Stream& stream) {
  if (!home_ || (home_ == stream && others_.empty()) || capturing(stream) ||
      std::ranges::any_of(streams(), capturing)) {
    return;
  }
  hand_over(stream);
  home_ = stream;
  others_.clear();
}

bool Block::is_in_a_graph() {
  const std::lock_guard lock(mutex_);
  return !std::all_of(graphs_.begin(), graphs_.end(), std::mem_fn(&Fence::passed));
}

std::vector<Stream> Block::streams() {
  std::vector<Stream> all;
  if (home_) {
    all.push_back(home_);
    const std::lock_guard lock(mutex_);
    for (const Use& use : others_) {
      all.push_back(use.stream);
    }
  }
  return all;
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
  if (data_ == nullptr || deleter_) {
    return false;
  }
  const Stream owner = stream_for_allocator(device_, home_);
  if (!with_deferred_blocks(*allocator_,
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
