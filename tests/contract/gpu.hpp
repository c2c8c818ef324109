// What the contract suite needs beyond the library: the things that a caller's own CUDA code
// does. The simulated device and real CUDA each define them.
#pragma once

#include <gtest/gtest.h>

#include <memory>

#include "support/storages.hpp"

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

/// A caller's own stream on GPU 0, which doesn't synchronise with the legacy one.
void* create_foreign_stream();
void destroy_foreign_stream(void* handle);

}  // namespace tonnage::test
