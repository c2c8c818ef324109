// The memory of CUDA graphs.
//
// A graph writes its blocks at every replay, so they can serve nobody else while it can run. But a
// block that a capture has allocated and freed can serve that capture's later work on the same
// stream, and the captures of other graphs that never run at the same time. So such blocks wait in
// a `GraphMemory`, which gives them back to its pool once all of its users are gone.
#pragma once

#include <array>
#include <memory>
#include <set>

#include "memory/pool_facade.hpp"

namespace tonnage::memory {

/// Its pool's lock guards it.
struct GraphMemory {
  /// What one stream has freed, in each of the pool's arenas.
  struct Freed {
    Stream stream;
    std::array<FreeRanges, 2> ranges;
  };

  /// A fence for each user that is still there.
  detail::Fences remaining_users() const;

  /// Alive while more graphs may join. Empty if the memory is one capture's.
  GraphToken sharing;
  std::set<GraphToken, std::owner_less<>> graphs;
  detail::SureMap<std::uint64_t, Freed> by_stream;
};

/// What `Pool::for_graphs` gives.
class GraphPool final : public PoolFacade<Pool> {
 public:
  GraphPool(const std::shared_ptr<PagePool>& pool, std::shared_ptr<const Sleeper> sleeper);

  void* allocate(std::size_t bytes, const Stream& stream) override;
  /// Takes again a block that it has given before. Throws StateError if that isn't free.
  void allocate_at(std::byte* data, std::size_t bytes);

 private:
  std::shared_ptr<const void> alive_ = std::make_shared<char>();
  std::shared_ptr<GraphMemory> memory_ = std::make_shared<GraphMemory>();
};

}  // namespace tonnage::memory
