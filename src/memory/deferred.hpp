// Releases that wait for queued GPU work or for graphs, without making anyone wait for them.
#pragma once

#include <memory>
#include <utility>

#include "core/fence.hpp"

namespace tonnage::memory {

/// Queues the call `release(closure)`.
void defer(detail::Fences fences, std::shared_ptr<void> closure, void (*release)(void*));

/// Calls `release` once the fences have passed, with no lock held: now if it can, or else within
/// one of the calls below. It works when the heap is spent.
template <class Release>
void release_after(detail::Fences fences, Release release) {
  if (detail::have_passed(fences)) {
    release();
    return;
  }
  defer(std::move(fences),
        std::allocate_shared<Release>(detail::SureAllocator<Release>(), std::move(release)),
        [](void* closure) { (*static_cast<Release*>(closure))(); });
}

/// Looks at a few entries, so it costs little however many wait.
void release_some_finished();

void release_all_finished();

/// Waits for the queued work first. Returns whether any entry was waiting.
bool wait_and_release();

}  // namespace tonnage::memory
