#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <tonnage/error.hpp>
#include <tonnage/interop/sizes.hpp>
#include <tonnage/interop/tenant.hpp>
#include <tonnage/interop/tools.hpp>
#include <tonnage/storage.hpp>
#include <unordered_map>

#include "core/stream_state.hpp"
#include "memory/defaults.hpp"
#include "memory/graph_pool.hpp"
#include "memory/sleep.hpp"

namespace tonnage::detail {
namespace {

struct Tenants {
  /// A default pool, and one of a tenant's streams on its GPU.
  struct Lane {
    Pool* pool;
    Stream stream;
  };

  /// For a block that is a segment, in a region, or that other streams use.
  struct Note {
    std::shared_ptr<Allocator> region{};
    bool is_segment = false;
    std::vector<Stream> streams{};
  };

  /// Takes the lock, and lets go of it.
  Lane lane_of(int device, void* handle, std::unique_lock<std::mutex> lock) {
    if (const auto found = lanes.find({device, handle}); found != lanes.end()) {
      return found->second;
    }
    lock.unlock();
    const Device gpu = Device::cuda(device);
    const Lane lane{default_pool(gpu).get(), Stream::wrap(handle, gpu)};
    open_to_tenants_gpus(gpu);
    lock.lock();
    return lanes.try_emplace({device, handle}, lane).first->second;
  }

  Lane lane_of(int device, void* handle) {
    return lane_of(device, handle, std::unique_lock(mutex));
  }

  void* allocate_in(const std::shared_ptr<Allocator>& region, std::size_t bytes,
                    const Stream& stream, bool is_segment) {
    void* const data = region->allocate(bytes, stream);
    try {
      const std::lock_guard lock(mutex);
      notes[data] = {region, is_segment};
    } catch (...) {
      region->deallocate(data, bytes, stream);
      throw;
    }
    return data;
  }

  std::mutex mutex;
  /// By GPU and handle. They are kept so that the pool doesn't take their streams for abandoned.
  std::map<std::pair<int, void*>, Lane> lanes;
  std::set<int> devices;
  std::unordered_map<void*, Note> notes;
  /// Whether any stream has ever been recorded.
  std::atomic<bool> has_streams = false;
};

Tenants& tenants() {
  static auto* const instance = new Tenants;  // Outlives the tenants' global arrays.
  return *instance;
}

std::map<int, std::optional<void*>>& streams_for_regions() {
  thread_local std::map<int, std::optional<void*>> streams;
  return streams;
}

std::shared_ptr<Allocator> region_for(int device, void* stream) {
  auto region = memory::entered_allocator(Device::cuda(device));
  return region && streams_for_regions()[device] == stream ? region : nullptr;
}

}  // namespace

void open_to_tenants_gpus(Device device) {
  const int index = resolve(device).index();
  const std::lock_guard lock(tenants().mutex);
  if (!tenants().devices.contains(index)) {
    for (const int other : tenants().devices) {
      backend().open_to_peer(index, other);
      backend().open_to_peer(other, index);
    }
    tenants().devices.insert(index);
  }
}

void tenant::choose_stream_for_regions(int device, std::optional<void*> stream) {
  streams_for_regions()[device] = stream;
}

bool tenant::is_asleep(const void* data) {
  try {
    memory::Awake().keep(address(data));
    return false;
  } catch (const StateError&) {
    return true;
  }
}

void* tenant::allocate(std::size_t bytes, int device, void* stream, Pool* graphs) {
  const Tenants::Lane lane = tenants().lane_of(device, stream);
  if (const auto region = region_for(device, stream);
      region && graphs == nullptr && !capturing(lane.stream)) {
    return tenants().allocate_in(region, bytes, lane.stream, false);
  }
  void* const data = (graphs != nullptr ? graphs : lane.pool)->allocate(bytes, lane.stream);
  if (tenants().has_streams) {  // They may have been recorded for memory that wasn't the tenant's.
    const std::lock_guard lock(tenants().mutex);
    tenants().notes.erase(data);
  }
  return data;
}

void* tenant::allocate_segment(std::size_t bytes, int device, void* stream) {
  const auto region = region_for(device, stream);
  return tenants().allocate_in(region ? region : default_pool(Device::cuda(device)), bytes,
                               tenants().lane_of(device, stream).stream, true);
}

void tenant::allocate_at(void* data, std::size_t bytes, Pool& graphs) {
  dynamic_cast<memory::GraphPool&>(graphs).allocate_at(static_cast<std::byte*>(data), bytes);
}

void tenant::free(void* data, std::size_t bytes, int device, void* stream) {
  std::unique_lock lock(tenants().mutex);
  const auto entry = tenants().notes.extract(data);
  const Tenants::Lane lane = tenants().lane_of(device, stream, std::move(lock));
  if (!entry) {
    lane.pool->deallocate(data, bytes, lane.stream);
    return;
  }
  const auto& [region, is_segment, streams] = entry.mapped();
  {  // A storage knows how to wait for several streams.
    const Device gpu = Device::cuda(device);
    const Storage block = Storage::adopt(Span(data, bytes, DType::uint8, gpu),
                                         region ? region : default_pool(gpu), lane.stream);
    for (const Stream& other : streams) {
      block.record_stream(other);
    }
  }
  if (is_segment) {
    region->trim();
  }
}

void tenant::record_stream(void* data, int device, void* stream) {
  const Stream other = Stream::wrap(stream, Device::cuda(device));
  const std::lock_guard lock(tenants().mutex);
  tenants().has_streams = true;
  std::vector<Stream>& streams = tenants().notes[data].streams;
  if (std::ranges::find(streams, other) == streams.end()) {
    streams.push_back(other);
  }
}

void tenant::copy_between(void* dst, int dst_device, const void* src, int src_device,
                          std::size_t bytes, void* stream) {
  driver_copy(Span(dst, bytes, DType::uint8, Device::cuda(dst_device)),
              Span(src, bytes, DType::uint8, Device::cuda(src_device)),
              tenants().lane_of(src_device, stream).stream);
}

void tenant::empty_cache() {
  std::unique_lock lock(tenants().mutex);
  const std::set<int> devices = tenants().devices;
  tenants().lanes.clear();
  lock.unlock();
  for (const int device : devices) {
    trim_pools(Device::cuda(device));
  }
}

}  // namespace tonnage::detail
