// Tonnage's pool as a complete allocator of PyTorch's. It depends on PyTorch's C++ ABI, so
// _allocator.py compiles it against the installed PyTorch. It only keeps books and translates: all
// memory comes through the hooks.
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <map>
#include <mutex>
#include <ranges>
#include <tuple>

#include "_books.hpp"
#include "_hooks.hpp"

namespace tonnage::python {
namespace {

namespace pluggable = torch::cuda::CUDAPluggableAllocator;

/// Some methods' parameters differ from release to release, so they are read off the base class.
template <class Result, class... Parameters>
std::tuple<Parameters...> parameters_of(Result (CUDAAllocator::*)(Parameters...));

template <class Snapshot, class History, class UseOnOom, class CreatePool>
class Allocator;

template <class... Snapshot, class... History, class... UseOnOom, class Foreign>
class Allocator<std::tuple<Snapshot...>, std::tuple<History...>, std::tuple<UseOnOom...>,
                std::tuple<DeviceIndex, MempoolId_t, Foreign>>
    final : public pluggable::CUDAPluggableAllocator {
 public:
  explicit Allocator(const TorchHooks& hooks)
      : CUDAPluggableAllocator(nullptr, nullptr), hooks_(hooks), native_(get()) {}

  void init(int device_count) override {
    const Lock lock(mutex_);
    books_.set_device_count(device_count);
    initialized_ = true;
  }

  // Blocks

  c10::DataPtr allocate(std::size_t bytes) override {
    return owner_of(raw_alloc(bytes), c10::cuda::current_device());
  }

  void* raw_alloc(std::size_t bytes) override {
    return bytes != 0 ? raw_alloc_with_stream(bytes, c10::cuda::getCurrentCUDAStream()) : nullptr;
  }

  void* raw_alloc_with_stream(std::size_t bytes, cudaStream_t stream) override {
    if (bytes == 0) {
      return nullptr;
    }
    LiveBlock block{bytes, c10::cuda::current_device(), stream};
    block.context = gather(RecordContext::STATE);
    const std::shared_ptr<void> graphs = route(block);
    TorchHooks::Message lack;
    lack[0] = 0;
    void* const data = block.foreign != nullptr
                           ? allocate_foreign(block)
                           : hooks_.allocate(bytes, block.device, stream, graphs.get(), lack);
    if (data == nullptr) {
      fail(block, lack.data());
    }
    add(data, block);
    return data;
  }

  void raw_delete(void* data) override {
    if (data == nullptr) {
      return;
    }
    const Context context = gather(RecordContext::ALL);
    Lock lock(mutex_);
    const LiveBlock block = books_.remove(data, context);
    tell_profiler(data, block, -1);
    if (block.foreign != nullptr) {
      foreign_cache_.emplace_back(data, block);
      return;
    }
    lock.unlock();
    hooks_.free(data, block.requested, block.device, block.stream);
  }

  using CUDAPluggableAllocator::recordStream;
  void recordStream(const c10::DataPtr& owner, c10::cuda::CUDAStream stream) override {
    Lock lock(mutex_);
    const auto found = books_.blocks().find(owner.get());
    if (owner.get_deleter() != raw_deleter() || found == books_.blocks().end() ||
        (found->second.stream == stream.stream() &&
         found->second.device == stream.device_index())) {
      return;
    }
    if (found->second.foreign != nullptr) {
      foreign_on_other_streams_.insert(owner.get());
      return;
    }
    lock.unlock();
    hooks_.record_stream(owner.get(), stream.device_index(), stream.stream());
  }

  void* getBaseAllocation(void* data, std::size_t* size) override {
    const Lock lock(mutex_);
    const auto found = books_.blocks().find(data);
    TORCH_CHECK(found != books_.blocks().end(), "invalid device pointer: ", data);
    if (size != nullptr) {
      *size = found->second.size();
    }
    return data;
  }

  cudaError_t memcpyAsync(void* dst, int dst_device, const void* src, int src_device,
                          std::size_t bytes, cudaStream_t stream, bool has_access) override {
    if (has_access || dst_device == src_device || bytes == 0) {
      return cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDeviceToDevice, stream);
    }
    hooks_.copy_between(dst, dst_device, src, src_device, bytes, stream);
    return cudaSuccess;
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return native_->getIpcDevPtr(std::move(handle));
  }

  ShareableHandle shareIpcHandle(void* /*data*/) override {
    TORCH_CHECK(false,
                "a GPU tensor in Tonnage's pool can't be sent to another process; send "
                "tonnage.to(tensor).storage.clone().share_memory_(), or a tensor on the host");
  }

  // Limits and statistics

  void emptyCache(MempoolId_t /*pool*/) override {
    free_foreign();
    hooks_.empty_cache();
  }

  void cacheInfo(DeviceIndex device, std::size_t* largest) override {
    *largest = std::max(*largest, hooks_.available_bytes(device));
  }

  double getMemoryFraction(DeviceIndex device) override {
    return std::min(1.0, static_cast<double>(hooks_.limit(device)) / total_bytes(device));
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    TORCH_CHECK(0 <= fraction && fraction <= 1, "a fraction lies from 0 to 1, unlike ", fraction);
    hooks_.set_limit(
        device, fraction < 1 ? static_cast<std::size_t>(fraction * total_bytes(device)) : SIZE_MAX);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    const Lock lock = refreshed(device);
    return books_.stats(device);
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    const Lock lock = refreshed(device);
    books_.reset(device, &Stat::reset_accumulated);
    books_.stats(device).num_ooms = 0;
  }

  void resetPeakStats(DeviceIndex device) override {
    const Lock lock = refreshed(device);
    books_.reset(device, &Stat::reset_peak);
  }

  SnapshotInfo snapshot(Snapshot... given) override {
    const Lock lock(mutex_);
    return books_.snapshot(std::get<0>(std::tie(given...)));
  }

  void recordHistory(History... given) override {
    const auto all = std::tie(given...);
    const bool is_on = std::get<0>(all);
    const Lock lock(mutex_);
    gatherer_ = is_on ? std::get<1>(all) : nullptr;
    gathers_from_ = std::get<3>(all);
    books_.keep_history(is_on ? std::max<std::size_t>(std::get<2>(all), 1) : 0, std::get<4>(all));
  }

  bool isHistoryEnabled() override {
    const Lock lock(mutex_);
    return books_.keeps_history();
  }

  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
    const Lock lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  // Private pools, which graphs and MemPools have

  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, Foreign allocator) override {
    const Lock lock(mutex_);
    use(device, id).foreign = allocator ? &*foreigns_.emplace_back(allocator) : nullptr;
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id,
                           std::function<bool(cudaStream_t)> filter) override {
    const Lock lock(mutex_);
    use(device, id);
    routes_.emplace_back(PoolKey(device, id), std::move(filter));
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    const Lock lock(mutex_);
    const auto found = std::find_if(routes_.begin(), routes_.end(), [&](const Route& route) {
      return route.first == PoolKey(device, id);
    });
    TORCH_CHECK(found != routes_.end(), "endAllocateToPool: nothing is allocated to that pool");
    routes_.erase(found);
  }

  void releasePool(DeviceIndex device, MempoolId_t id) override {
    const Lock lock(mutex_);
    if (--pools_.at({device, id}).uses == 0) {
      pools_.erase({device, id});
    }
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t id) override {
    const Lock lock(mutex_);
    return pools_.at({device, id}).uses;
  }

  // Both only tune PyTorch's own cache.
  void setUseOnOOM(UseOnOom... /*given*/) override {}
  // NOLINTNEXTLINE(*-use-override, *-missing-override): older releases lack it.
  void setNoSplit(DeviceIndex /*device*/, MempoolId_t /*id*/) {}

  // torch.compile's trees of graphs go back to a pool's earlier state to record another branch.

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id,
                                const std::unordered_set<void*>& expected) override {
    const auto live = state_of({device, id});
    return live->blocks.size() == expected.size() &&
           std::all_of(live->blocks.begin(), live->blocks.end(),
                       [&](const auto& entry) { return expected.count(entry.first) != 0; });
  }

  std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t id) override {
    return state_of({device, id});
  }

  CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                         std::shared_ptr<AllocatorState> given) override {
    const auto& earlier = dynamic_cast<const PoolState&>(*given);
    const auto now = state_of(earlier.key);
    CheckpointDelta delta;
    for (const auto& [data, block] : now->blocks) {
      raw_delete(delta.ptrs_freed.emplace_back(data));
    }
    Lock lock(mutex_);
    const std::shared_ptr<void> graphs = pools_.at(earlier.key).graphs;
    lock.unlock();
    for (const auto& [data, block] : earlier.blocks) {
      hooks_.allocate_at(data, block.requested, graphs.get());
      add(data, block);
      delta.dataptrs_allocd.push_back(owner_of(data, device));
    }
    return delta;
  }

 private:
  using Lock = std::unique_lock<std::mutex>;
  using PoolKey = std::pair<DeviceIndex, MempoolId_t>;
  using Route = std::pair<PoolKey, std::function<bool(cudaStream_t)>>;

  struct PrivatePool {
    std::shared_ptr<void> graphs;
    CUDAAllocator* foreign = nullptr;
    int uses = 0;
  };

  struct PoolState : AllocatorState {
    PoolKey key;
    std::vector<std::pair<void*, LiveBlock>> blocks;
  };

  static double total_bytes(DeviceIndex device) {
    cudaDeviceProp properties{};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
    return static_cast<double>(properties.totalGlobalMem);
  }

  c10::DataPtr owner_of(void* data, DeviceIndex device) const {
    return {data, data, raw_deleter(), c10::Device(c10::DeviceType::CUDA, device)};
  }

  /// It takes the GIL, so no lock is held.
  Context gather(RecordContext level) const {
    const CreateContextFn gatherer = gatherer_;
    return gatherer != nullptr && gathers_from_ >= level ? gatherer() : nullptr;
  }

  /// Gives the block its private pool, if it has one. The latest route wins.
  std::shared_ptr<void> route(LiveBlock& block) {
    const Lock lock(mutex_);
    for (const auto& [key, takes] : std::views::reverse(routes_)) {
      if (key.first == block.device && takes(block.stream)) {
        const PrivatePool& pool = pools_.at(key);
        block.pool = key.second;
        block.foreign = pool.foreign;
        return pool.graphs;
      }
    }
    return nullptr;
  }

  /// Another allocator knows nothing of streams or graphs, so its blocks serve only their own pool
  /// and stream, until that pool is gone.
  void* allocate_foreign(const LiveBlock& wanted) {
    Lock lock(mutex_);
    const auto found = std::find_if(foreign_cache_.begin(), foreign_cache_.end(), [&](auto& entry) {
      const auto& [data, block] = entry;
      return block.pool == wanted.pool && block.stream == wanted.stream &&
             block.size() == wanted.size() && foreign_on_other_streams_.count(data) == 0;
    });
    if (found == foreign_cache_.end()) {
      lock.unlock();
      return wanted.foreign->raw_alloc_with_stream(wanted.size(), wanted.stream);
    }
    void* const data = found->first;
    foreign_cache_.erase(found);
    return data;
  }

  void free_foreign() {
    Lock lock(mutex_);
    const auto unused =
        std::partition(foreign_cache_.begin(), foreign_cache_.end(), [&](const auto& entry) {
          return !routes_.empty() || pools_.count({entry.second.device, entry.second.pool}) != 0;
        });
    const std::vector<std::pair<void*, LiveBlock>> freed(unused, foreign_cache_.end());
    foreign_cache_.erase(unused, foreign_cache_.end());
    for (const auto& [data, block] : freed) {
      foreign_on_other_streams_.erase(data);
    }
    lock.unlock();
    for (const auto& [data, block] : freed) {
      const c10::cuda::CUDAGuard on_its_gpu(block.device);
      C10_CUDA_CHECK(cudaDeviceSynchronize());
      block.foreign->raw_delete(data);
    }
  }

  PrivatePool& use(DeviceIndex device, MempoolId_t id) {
    PrivatePool& pool = pools_[{device, id}];
    if (!pool.graphs) {
      pool.graphs = std::shared_ptr<void>(hooks_.new_graphs(device), hooks_.drop_graphs);
    }
    ++pool.uses;
    return pool;
  }

  std::shared_ptr<PoolState> state_of(const PoolKey& key) {
    auto state = std::make_shared<PoolState>();
    state->key = key;
    const Lock lock(mutex_);
    for (const auto& [data, block] : books_.blocks()) {
      if (PoolKey(block.device, block.pool) == key) {
        state->blocks.emplace_back(data, block);
      }
    }
    return state;
  }

  Lock refreshed(DeviceIndex device) {
    TORCH_CHECK(0 <= device && device < c10::cuda::device_count() && initialized_,
                "Invalid device argument ", static_cast<int>(device), ": did you call init?");
    const std::size_t reserved = hooks_.reserved_bytes(device);
    Lock lock(mutex_);
    books_.set_reserved(device, reserved);
    return lock;
  }

  void add(void* data, const LiveBlock& block) {
    const Lock lock = refreshed(block.device);
    books_.add(data, block);
    tell_profiler(data, block, 1);
  }

  void tell_profiler(void* data, const LiveBlock& block, int sign) {
    const auto& stats = books_.stats(block.device);
    c10::reportMemoryUsageToProfiler(
        data, sign * static_cast<std::int64_t>(block.size()), stats.allocated_bytes[0].current,
        stats.reserved_bytes[0].current, c10::Device(c10::DeviceType::CUDA, block.device));
  }

  /// cuDNN tries its next plan only after this class of error.
  [[noreturn]] void fail(const LiveBlock& block, const char* cause) {
    Lock lock = refreshed(block.device);
    books_.add_failure(block);
    const std::int64_t allocated = books_.stats(block.device).allocated_bytes[0].current;
    const std::int64_t reserved = books_.stats(block.device).reserved_bytes[0].current;
    const std::vector<OutOfMemoryObserver> observers = observers_;
    lock.unlock();
    c10::reportOutOfMemoryToProfiler(static_cast<std::int64_t>(block.requested), allocated,
                                     reserved, c10::Device(c10::DeviceType::CUDA, block.device));
    for (const OutOfMemoryObserver& observer : observers) {
      observer(block.device, block.requested, static_cast<std::size_t>(total_bytes(block.device)),
               hooks_.available_bytes(block.device));
    }
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. ", cause);
  }

  const TorchHooks hooks_;
  CUDAAllocator* const native_;
  std::atomic<CreateContextFn> gatherer_ = nullptr;
  std::atomic<RecordContext> gathers_from_ = RecordContext::NEVER;

  std::mutex mutex_;
  Books books_;
  std::map<PoolKey, PrivatePool> pools_;
  std::vector<Route> routes_;
  /// Their blocks may outlive their pools.
  std::vector<Foreign> foreigns_;
  std::vector<std::pair<void*, LiveBlock>> foreign_cache_;
  std::unordered_set<void*> foreign_on_other_streams_;
  std::vector<OutOfMemoryObserver> observers_;
};

}  // namespace

/// PyTorch has not started CUDA.
extern "C" [[gnu::visibility("default")]] void tonnage_install(const TorchHooks* hooks) {
  using Ours = Allocator<decltype(parameters_of(&CUDAAllocator::snapshot)),
                         decltype(parameters_of(&CUDAAllocator::recordHistory)),
                         decltype(parameters_of(&CUDAAllocator::setUseOnOOM)),
                         decltype(parameters_of(&CUDAAllocator::createOrIncrefPool))>;
  // It outlives PyTorch's global tensors.
  const std::shared_ptr<Ours> ours(new Ours(*hooks), [](Ours* /*kept*/) {});
  pluggable::changeCurrentAllocator(ours);
  c10::SetAllocator(c10::DeviceType::CUDA, ours.get());  // Where torch.accelerator looks.
}

}  // namespace tonnage::python
