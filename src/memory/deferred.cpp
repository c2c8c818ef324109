#include "memory/deferred.hpp"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

namespace tonnage::memory {
namespace {

struct Entry {
  std::vector<Event> events;
  std::function<void()> release;
};

struct Queue {
  std::mutex mutex;
  std::list<Entry> entries;
  std::atomic<bool> occupied = false;
};

Queue& queue() {
  static auto* const instance = new Queue;  // Outlives global storages.
  return *instance;
}

}  // namespace

void defer_release(std::vector<Event> events, std::function<void()> release) {
  const std::lock_guard lock(queue().mutex);
  queue().entries.push_back({std::move(events), std::move(release)});
  queue().occupied = true;
}

void release_finished() {
  Queue& waiting = queue();
  // Stops at the second busy entry, so a call costs little however many wait. Busy ones go to
  // the back, so that they hold up no others.
  for (int busy = 0; busy < 2 && waiting.occupied;) {
    std::list<Entry> finished;
    {
      const std::lock_guard lock(waiting.mutex);
      if (waiting.entries.empty()) {
        return;
      }
      const auto first = waiting.entries.begin();
      if (!std::all_of(first->events.begin(), first->events.end(), std::mem_fn(&Event::done))) {
        waiting.entries.splice(waiting.entries.end(), waiting.entries, first);
        ++busy;
        continue;
      }
      finished.splice(finished.end(), waiting.entries, first);
      waiting.occupied = !waiting.entries.empty();
    }
    finished.front().release();
  }
}

bool release_all() {
  std::vector<Event> events;
  std::size_t count = 0;
  {
    const std::lock_guard lock(queue().mutex);
    count = queue().entries.size();
    for (const Entry& entry : queue().entries) {
      events.insert(events.end(), entry.events.begin(), entry.events.end());
    }
  }
  for (const Event& event : events) {
    event.synchronize();
  }
  release_finished();
  return count != 0;
}

}  // namespace tonnage::memory
