#include "memory/deferred.hpp"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

#include "core/backend.hpp"
#include "core/cleanup.hpp"

namespace tonnage::memory {
namespace {

using detail::Fence;

struct Entry {
  std::vector<Fence> fences;
  std::function<void()> release;

  /// A failed query counts as no: keeping the memory is safer than reusing it.
  bool is_ready() {
    detail::attempt([&] {
      while (!fences.empty() && fences.back().passed()) {
        fences.pop_back();
      }
    });
    return fences.empty();
  }
};

struct Queue {
  std::mutex mutex;
  std::list<Entry> entries;
  std::atomic<std::size_t> size = 0;
};

Queue& queue() {
  static auto* const instance = new Queue;  // Outlives global storages.
  return *instance;
}

std::unique_lock<std::mutex> lock_queue() {
  detail::backend();  // Throws after a fork, when the lock may be held for good.
  return std::unique_lock(queue().mutex);
}

/// Stops after `patience` busy entries. They go to the back, so that they hold up no others.
void release_finished(std::size_t patience) {
  Queue& waiting = queue();
  if (waiting.size == 0) {
    return;
  }
  std::list<Entry> finished;
  {
    const auto lock = lock_queue();
    std::list<Entry>& entries = waiting.entries;
    for (std::size_t left = entries.size(); left != 0 && patience != 0; --left) {
      const bool ready = entries.front().is_ready();
      std::list<Entry>& target = ready ? finished : entries;
      target.splice(target.end(), entries, entries.begin());
      patience -= ready ? 0 : 1;
    }
    waiting.size = entries.size();
  }
  for (const Entry& entry : finished) {
    detail::attempt(entry.release);
  }
}

}  // namespace

void release_after(std::vector<Fence> fences, std::function<void()> release) {
  Entry entry{std::move(fences), std::move(release)};
  if (entry.is_ready()) {
    entry.release();
    return;
  }
  const auto lock = lock_queue();
  queue().entries.push_back(std::move(entry));
  ++queue().size;
}

void release_some_finished() { release_finished(2); }

void release_all_finished() { release_finished(SIZE_MAX); }

bool wait_and_release() {
  if (queue().size == 0) {
    return false;
  }
  // A block's release can defer it again: by its storage first, and then by its allocator.
  for (int round = 0; round < 3 && queue().size != 0; ++round) {
    std::vector<Fence> fences;
    {
      const auto lock = lock_queue();
      for (const Entry& entry : queue().entries) {
        fences.insert(fences.end(), entry.fences.begin(), entry.fences.end());
      }
    }
    for (Fence& fence : fences) {
      fence.wait();
    }
    release_all_finished();
  }
  return true;
}

}  // namespace tonnage::memory
