// All the GPUs' pools, so that one that lacks memory can have the others' caches.
#include <mutex>
#include <tonnage/interop/process.hpp>
#include <tonnage/interop/tenant.hpp>
#include <vector>

#include "core/fork.hpp"
#include "memory/defaults.hpp"

namespace tonnage {
namespace {

struct PoolList {
  std::mutex mutex;
  std::vector<std::weak_ptr<Pool>> pools;
};

std::vector<std::shared_ptr<Pool>> pools_of(Device device) {
  auto& [mutex, listed] = detail::of_this_process<PoolList>();
  std::vector<std::shared_ptr<Pool>> pools;
  {
    const std::lock_guard lock(mutex);
    pools.reserve(listed.size());
    for (const std::weak_ptr<Pool>& each : listed) {
      pools.push_back(each.lock());
    }
  }
  device = detail::resolve(device);
  std::erase_if(pools, [&](const auto& pool) { return !pool || pool->device() != device; });
  return pools;
}

}  // namespace

void memory::list_pool(const std::shared_ptr<Pool>& pool) {
  if (pool->device().is_cuda()) {
    auto& [mutex, listed] = detail::of_this_process<PoolList>();
    const std::lock_guard lock(mutex);
    std::erase_if(listed, std::mem_fn(&std::weak_ptr<Pool>::expired));
    listed.push_back(pool);
  }
}

std::size_t detail::reserved_by_pools(Device device) {
  std::size_t bytes = 0;
  for (const auto& pool : pools_of(device)) {
    bytes += pool->reserved_bytes().value_or(0);
  }
  return bytes;
}

void detail::trim_pools(Device device) {
  default_pool(device)->trim();  // The host's isn't listed.
  for (const auto& pool : pools_of(device)) {
    pool->trim();
  }
}

}  // namespace tonnage
