// What PyTorch expects its allocator to know: the live blocks, their statistics, and their history.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <unordered_map>
#include <vector>

namespace tonnage::python {

// NOLINTNEXTLINE(*-using-namespace): its names move between namespaces from release to release.
using namespace c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::CachingAllocator::Stat;
using c10::cuda::MempoolId_t;
using Context = std::shared_ptr<c10::GatheredContext>;

struct LiveBlock {
  std::size_t size() const { return (requested + 511) / 512 * 512; }
  bool is_large() const { return size() > std::size_t{1} << 20; }

  std::size_t requested;
  DeviceIndex device;
  cudaStream_t stream;
  MempoolId_t pool{};
  /// Set for a block of a MemPool that has an allocator of its own.
  CUDAAllocator* foreign = nullptr;
  Context context{};
};

/// Its owner's lock guards it.
class Books {
 public:
  const std::unordered_map<void*, LiveBlock>& blocks() const { return blocks_; }
  c10::CachingDeviceAllocator::DeviceStats& stats(DeviceIndex device) {
    return devices_.at(device).stats;
  }

  void add(void* data, const LiveBlock& block) {
    blocks_.emplace(data, block);
    count(block, &Stat::increase);
    trace(TraceEntry::ALLOC, data, block, block.context);
  }

  LiveBlock remove(void* data, const Context& context) {
    auto entry = blocks_.extract(data);
    TORCH_CHECK(entry, "invalid device pointer: ", data);
    count(entry.mapped(), &Stat::decrease);
    trace(TraceEntry::FREE_REQUESTED, data, entry.mapped(), context);
    trace(TraceEntry::FREE_COMPLETED, data, entry.mapped(), context);
    return std::move(entry.mapped());
  }

  void add_failure(const LiveBlock& block) {
    ++stats(block.device).num_ooms;
    trace(TraceEntry::OOM, nullptr, block, block.context);
  }

  void set_reserved(DeviceIndex device, std::size_t bytes) {
    Stat& all = stats(device).reserved_bytes[0];
    const auto before = static_cast<std::size_t>(all.current);
    bytes >= before ? all.increase(bytes - before) : all.decrease(before - bytes);
  }

  void reset(DeviceIndex device, void (Stat::*how)()) {
    auto& all = stats(device);
    for (auto* const kinds : {&all.allocation, &all.active, &all.allocated_bytes, &all.active_bytes,
                              &all.requested_bytes, &all.reserved_bytes}) {
      for (Stat& each : *kinds) {
        (each.*how)();
      }
    }
  }

  /// 0 keeps none.
  void keep_history(std::size_t entries, bool clears) {
    max_entries_ = entries;
    for (OfDevice& device : devices_) {
      if (entries == 0 || clears) {
        device.history.clear();
      }
    }
  }
  bool keeps_history() const { return max_entries_ != 0; }

  /// Each live block is a segment of its own. A `pool` of zeros stands for all.
  SnapshotInfo snapshot(MempoolId_t pool) const {
    SnapshotInfo result{};
    for (const auto& [data, block] : blocks_) {
      if (pool == MempoolId_t{} || pool == block.pool) {
        result.segments.push_back(segment_of(data, block));
      }
    }
    std::sort(result.segments.begin(), result.segments.end(),
              [](const SegmentInfo& a, const SegmentInfo& b) { return a.address < b.address; });
    for (const OfDevice& device : devices_) {
      result.device_traces.emplace_back(device.history.begin(), device.history.end());
    }
    return result;
  }

  void set_device_count(int count) { devices_.resize(count); }

 private:
  struct OfDevice {
    c10::CachingDeviceAllocator::DeviceStats stats{};
    std::deque<TraceEntry> history;
  };

  static SegmentInfo segment_of(void* data, const LiveBlock& block) {
    SegmentInfo segment;
    segment.device = block.device;
    segment.address = reinterpret_cast<std::size_t>(data);
    segment.total_size = segment.allocated_size = segment.active_size = block.size();
    segment.requested_size = block.requested;
    segment.stream = block.stream;
    segment.is_large = block.is_large();
    segment.owner_private_pool_id = block.pool;
    BlockInfo& whole = segment.blocks.emplace_back();
    whole.size = block.size();
    whole.requested_size = block.requested;
    whole.allocated = whole.active = true;
    whole.context_when_allocated = block.context;
    return segment;
  }

  void count(const LiveBlock& block, void (Stat::*change)(std::size_t)) {
    auto& all = stats(block.device);
    for (const std::size_t kind : {0, block.is_large() ? 2 : 1}) {
      (all.allocation[kind].*change)(1);
      (all.active[kind].*change)(1);
      (all.allocated_bytes[kind].*change)(block.size());
      (all.active_bytes[kind].*change)(block.size());
      (all.requested_bytes[kind].*change)(block.requested);
    }
  }

  void trace(TraceEntry::Action action, void* data, const LiveBlock& block,
             const Context& context) {
    if (!keeps_history()) {
      return;
    }
    auto& history = devices_.at(block.device).history;
    while (history.size() >= max_entries_) {
      history.pop_front();
    }
    history.emplace_back(action, block.device, reinterpret_cast<std::size_t>(data), block.requested,
                         block.stream, block.pool, 0, context);
    history.back().time_.t_ =
        std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  }

  std::unordered_map<void*, LiveBlock> blocks_;
  std::deque<OfDevice> devices_;
  std::size_t max_entries_ = 0;
};

}  // namespace tonnage::python
