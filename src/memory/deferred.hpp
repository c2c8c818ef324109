// Releases that wait for queued GPU work, without making anyone wait for it.
#pragma once

#include <functional>
#include <tonnage/stream.hpp>
#include <vector>

namespace tonnage::memory {

/// A later `release_finished` or `release_all` calls `release` once the events are done, with no
/// lock held.
void defer_release(std::vector<Event> events, std::function<void()> release);

/// Doesn't wait.
void release_finished();

/// Waits for every deferred release. Returns whether there was any.
bool release_all();

}  // namespace tonnage::memory
