// What the contract suite needs beyond the library: the things that a caller's own CUDA code
// does. The simulated device and real CUDA each define them.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <thread>

#include "support/storages.hpp"
#include "transfer/staging.hpp"

namespace tonnage::test {

inline constexpr std::size_t mib = std::size_t{1} << 20;

class GpuTest : public testing::Test {
 protected:
  void SetUp() override {
    if (cuda_device_count() == 0) {
      GTEST_SKIP() << "there is no GPU";
    }
  }

  static constexpr Device cpu = Device::cpu();
  static constexpr Device pinned = Device::pinned();
  const Device gpu = Device::cuda(0);
};

inline View flat_view(const Storage& storage) {
  return {storage, Layout::row_major({storage.size()})};
}

/// Holds up a stream until it is opened or destroyed. A call that waits for it anyway fails the
/// test after some seconds, and doesn't hang.
class Gate {
 public:
  explicit Gate(const Stream& stream);
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate();

  void open();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Queues work that lasts far longer than the calls that follow it.
void slow_work(const Stream& stream);

/// A caller's own kernel, of which the library knows nothing, that sets bytes.
void foreign_fill(void* data, std::size_t bytes, std::uint8_t value, const Stream& stream);

/// A caller's own kernel that compares bytes with `value`.
void check_on_gpu(const void* data, std::size_t bytes, std::uint8_t value, const Stream& stream);

/// Waits for all work, and returns how many of those checks failed since the last call.
std::size_t failed_checks();

/// An executable CUDA graph.
class Graph {
 public:
  /// Captures what `work` queues on `stream`, in CUDA's strictest mode.
  Graph(const Stream& stream, const std::function<void()>& work);
  void launch(const Stream& stream) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// While it lives, the pipeline takes GPU 0 to be full of the program's kernels.
class Congested {
 public:
  Congested() {
    const auto now = transfer::Congestion::Clock::now();
    const std::chrono::hours hour(1);
    transfer::congestion_of(0).note_wait(now, now + hour);
    transfer::congestion_of(0).note_wait(now + hour, now + 2 * hour);
  }
  Congested(const Congested&) = delete;
  Congested& operator=(const Congested&) = delete;
  ~Congested() { std::construct_at(&transfer::congestion_of(0)); }
};

/// CUDA reports the end of a graph from a thread of its own, a little later.
inline bool eventually(const std::function<bool()>& holds) {
  for (int tries = 0; tries < 2000 && !holds(); ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return holds();
}

/// A caller's own stream on GPU 0, which doesn't synchronise with the legacy one.
void* create_foreign_stream();
void destroy_foreign_stream(void* handle);

}  // namespace tonnage::test
