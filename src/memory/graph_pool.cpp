#include "memory/graph_pool.hpp"

#include <tonnage/error.hpp>

#include "memory/deferred.hpp"

namespace tonnage::memory {
namespace {

/// Empty unless the stream is being captured.
GraphToken graph_of(const Stream& stream) {
  return stream.accepts_work() && detail::capturing(stream)
             ? detail::backend().graph_token(detail::native(stream))
             : GraphToken();
}

}  // namespace

detail::Fences GraphMemory::remaining_users() const {
  detail::Fences fences;
  if (!sharing.expired()) {
    fences.push_back(detail::Fence::of_token(sharing));
  }
  for (const GraphToken& graph : graphs) {
    if (!graph.expired()) {
      fences.push_back(detail::Fence::of_token(graph));
    }
  }
  return fences;
}

GraphPool::GraphPool(const std::shared_ptr<PagePool>& pool, std::shared_ptr<const Sleeper> sleeper)
    : PoolFacade(pool, std::move(sleeper)) {
  memory_->sharing = alive_;
  pool->reclaim_when_unused(memory_);
}

void* GraphPool::allocate(std::size_t bytes, const Stream& stream) {
  return awake().allocate_for(memory_, bytes, stream);
}

void GraphPool::allocate_at(std::byte* data, std::size_t bytes) {
  PagePool& pool = awake();
  const Range block{data, pool.rounded(bytes)};
  const Lock lock(pool.mutex_);
  for (auto& [id, freed] : memory_->by_stream) {
    if (FreeRanges& ranges = pool.freed_by(*memory_, freed.stream, block.size);
        ranges.containing(data).contains(block)) {
      ranges.remove(block);
      pool.make_special(data).graph_memory = memory_;
      return;
    }
  }
  throw StateError("a block of the graphs' pool is still in use, so it can't be restored");
}

std::shared_ptr<Pool> new_graph_pool(const std::shared_ptr<PagePool>& pool,
                                     std::shared_ptr<const Sleeper> sleeper) {
  if (!pool->device().is_cuda()) {
    throw ValueError("only a GPU's pool has memory that graphs can share");
  }
  return std::make_shared<GraphPool>(pool, std::move(sleeper));
}

std::shared_ptr<Pool> PagePool::for_graphs() { return new_graph_pool(shared_from_this(), nullptr); }

std::shared_ptr<GraphMemory> PagePool::memory_of_capture(const Stream& stream) {
  const GraphToken graph = graph_of(stream);
  Lock lock(mutex_);
  if (const auto found = captures_.find(graph); found != captures_.end()) {
    return found->second;
  }
  auto memory = std::make_shared<GraphMemory>();
  memory->graphs.insert(graph);
  captures_.emplace(graph, memory);
  lock.unlock();
  reclaim_when_unused(memory);
  return memory;
}

std::byte* PagePool::allocate_for(const std::shared_ptr<GraphMemory>& memory, std::size_t bytes,
                                  const Stream& given) {
  const std::size_t size = rounded(bytes);
  const Stream& stream = order_on(given);
  check_stream(stream);
  const GraphToken graph = graph_of(stream);
  std::byte* data = nullptr;
  reclaiming(size, [&](Lock& /*lock*/) {
    if (!graph.expired()) {
      memory->graphs.insert(graph);
    }
    FreeRanges& freed = freed_by(*memory, stream, size);
    if (const Range found = freed.best_fit(size)) {
      data = found.begin;
      freed.remove({data, size});
      // A graph may run on any stream, so it gets memory that has no work on it at all.
    } else if (const std::size_t missing = place(size, nullptr, data)) {
      return missing;
    }
    make_special(data).graph_memory = memory;
    return std::size_t{0};
  });
  return data;
}

FreeRanges& PagePool::freed_by(GraphMemory& memory, const Stream& stream, std::size_t size) {
  GraphMemory::Freed& freed = memory.by_stream[detail::state_of(stream).id];
  freed.stream = stream;
  return freed.ranges.at(&arena_for(size) == &large() ? 1 : 0);
}

bool PagePool::keep_for_graphs(GraphMemory& memory, Range range, const Stream& stream,
                               detail::Fences& fences) {
  const GraphToken graph = graph_of(stream);
  const Lock lock(mutex_);
  if (memory.sharing.expired() && (graph.expired() || !memory.graphs.contains(graph))) {
    fences = memory.remaining_users();
    return false;
  }
  if (!graph.expired()) {
    memory.graphs.insert(graph);
  }
  freed_by(memory, stream, range.size).add(range);
  return true;
}

// Graphs may have joined by the time that the present users are gone, so it looks again then.
void PagePool::reclaim_when_unused(const std::shared_ptr<GraphMemory>& memory) {
  Lock lock(mutex_);
  if (detail::Fences users = memory->remaining_users(); !users.empty()) {
    lock.unlock();
    release_after(std::move(users),
                  [self = shared_from_this(), memory] { self->reclaim_when_unused(memory); });
    return;
  }
  for (const GraphToken& graph : memory->graphs) {
    captures_.erase(graph);
  }
  detail::Fences streams;
  for (const auto& [id, freed] : memory->by_stream) {
    streams.emplace_back(freed.stream);
  }
  lock.unlock();
  release_after(std::move(streams), [self = shared_from_this(), memory] {
    const Lock again(self->mutex_);
    for (auto& [id, freed] : memory->by_stream) {
      self->arenas_[0].idle.add_all(freed.ranges[0]);
      self->large().idle.add_all(freed.ranges[1]);
    }
    memory->by_stream.clear();
  });
}

}  // namespace tonnage::memory
