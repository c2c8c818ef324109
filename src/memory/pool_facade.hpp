#pragma once

#include <memory>
#include <utility>

#include "memory/pool.hpp"
#include "memory/sleep.hpp"

namespace tonnage::memory {

std::shared_ptr<Pool> new_graph_pool(const std::shared_ptr<PagePool>& pool,
                                     std::shared_ptr<const Sleeper> sleeper);

/// A pool that passes every call on to another. While its sleeper, if it has one, sleeps, it
/// reports no pages and gives out no memory. `Interface` is Pool or derives from it.
template <class Interface>
class PoolFacade : public Interface {
 public:
  PoolFacade(std::shared_ptr<PagePool> pool, std::shared_ptr<const Sleeper> sleeper)
      : pool_(std::move(pool)), sleeper_(std::move(sleeper)) {}

  Device device() const override { return pool_->device(); }
  void* allocate(std::size_t bytes, const Stream& stream) override {
    return awake().allocate(bytes, stream);
  }
  void deallocate(void* data, std::size_t bytes, const Stream& stream) noexcept override {
    pool_->deallocate(data, bytes, stream);
  }
  void* allocate_growable(std::size_t bytes, std::size_t max_bytes, const Stream& stream) override {
    return awake().allocate_growable(bytes, max_bytes, stream);
  }
  bool grow(void* data, std::size_t bytes, std::size_t new_bytes, const Stream& stream) override {
    return awake().grow(data, bytes, new_bytes, stream);
  }
  std::optional<std::size_t> reserved_bytes() const override {
    return sleeps() ? 0 : pool_->reserved_bytes();
  }
  void trim() override { pool_->trim(); }

  PoolUsage usage() const override {
    PoolUsage now = pool_->usage();
    now.reserved_bytes = sleeps() ? 0 : now.reserved_bytes;
    return now;
  }
  void set_limit(std::optional<std::size_t> bytes) override { pool_->set_limit(bytes); }
  std::optional<std::size_t> limit() const override { return pool_->limit(); }
  void set_out_of_memory_callback(std::function<bool(std::size_t)> callback) override {
    pool_->set_out_of_memory_callback(std::move(callback));
  }
  std::shared_ptr<Pool> for_graphs() override { return new_graph_pool(pool_, sleeper_); }

 protected:
  PagePool& inner() const { return *pool_; }

  /// The inner pool, for a call that gives out memory.
  PagePool& awake() const {
    if (sleeper_) {
      sleeper_->refuse_if_asleep();
    }
    return *pool_;
  }

 private:
  bool sleeps() const { return sleeper_ && sleeper_->is_asleep(); }

  std::shared_ptr<PagePool> pool_;
  std::shared_ptr<const Sleeper> sleeper_;
};

}  // namespace tonnage::memory
