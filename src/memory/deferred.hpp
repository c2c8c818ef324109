// Releases that wait for queued GPU work or for graphs, without making anyone wait for them.
#pragma once

#include <functional>
#include <vector>

#include "core/fence.hpp"

namespace tonnage::memory {

/// Calls `release` once the fences have passed, with no lock held: now if it can, or else within
/// one of the calls below.
void release_after(std::vector<detail::Fence> fences, std::function<void()> release);

/// Looks at a few entries, so it costs little however many wait.
void release_some_finished();

void release_all_finished();

/// Waits for the queued work first. Returns whether any entry was waiting.
bool wait_and_release();

}  // namespace tonnage::memory
