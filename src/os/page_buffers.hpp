#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "os/pages.hpp"

namespace tonnage::os {

/// Buffers of one huge page each, which the threads of a job take in turn. A disk fills one with a
/// single request, where small pages would need hundreds of pieces.
class PageBuffers {
 public:
  /// Calls `use` with a buffer that no other thread has meanwhile. Throws std::bad_alloc.
  void lend(const std::function<void(std::byte*)>& use) {
    std::unique_lock lock(mutex_);
    if (free_.empty()) {
      free_.push_back(new_page());
    }
    OwnedPages page = std::move(free_.back());
    free_.pop_back();
    lock.unlock();
    use(page.get());
    lock.lock();
    free_.push_back(std::move(page));
  }

 private:
  std::mutex mutex_;
  std::vector<OwnedPages> free_;
};

}  // namespace tonnage::os
