// Lets a call that waits for a network be cancelled.
#pragma once

#include <functional>
#include <tonnage/export.hpp>

namespace tonnage::detail {

/// While this lives, the calls of the thread that made it run `poll` on that thread about every
/// 100 ms for as long as they, or the workers that help them, wait for a network. What `poll`
/// throws ends the call. A thread's hooks are destroyed in the reverse order of their making.
class TONNAGE_API WaitHook {
 public:
  /// An empty `poll` hides the thread's earlier hooks, for a clean-up that mustn't be cancelled.
  explicit WaitHook(std::function<void()> poll);
  WaitHook(const WaitHook&) = delete;
  WaitHook& operator=(const WaitHook&) = delete;
  ~WaitHook();

  /// Runs the calling thread's hooks, the latest first. They don't run again inside one of them.
  static void poll();

 private:
  std::function<void()> poll_;
  const WaitHook* outer_;
};

}  // namespace tonnage::detail
