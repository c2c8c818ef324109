// Timing.
#pragma once

#include <functional>
#include <tonnage/storage.hpp>
#include <vector>

namespace tonnage::cli {

struct Spread {
  static Spread of(std::vector<double> values);

  double median;
  double low;
  double high;
};

/// In GB/s.
using Speed = Spread;

/// Runs `work` once to warm up, and then several times by the clock. `prepare` runs before each,
/// off the clock.
Speed measure(
    std::size_t bytes, const std::function<void()>& work,
    const std::function<void()>& prepare = [] {});

/// Queues `work` several times for each wait, as a kernel is too quick to time alone.
Speed measure_queued(std::size_t bytes, const Stream& stream, const std::function<void()>& work);

/// Times and verifies a copy.
Speed measure_copy(std::size_t bytes, const Storage& dst, const Storage& src);

/// One bare cudaMemcpyAsync and a wait for it.
void cuda_memcpy(const Storage& dst, const Storage& src, const Stream& stream = Stream::legacy());

/// Times and verifies that.
Speed measure_memcpy(const Storage& dst, const Storage& src);

/// cudaMemcpy from pinned memory. Its speed follows what others do with the host's memory, so it
/// is measured again just before each figure that is held against it.
class Link {
 public:
  explicit Link(const Storage& weights);
  Speed measure() const;

 private:
  Storage pinned_;
  Storage gpu_;
};

}  // namespace tonnage::cli
