// Finds writes to a weight's copy on the device, which would be lost when the copy leaves.
//
// A copy is summed before its first use, and again each time that it leaves. On a GPU a kernel does
// that, in order on the copy's stream. The sums are compared a pass later, at the weight's next
// use, so that the comparison seldom waits.
#pragma once

#include <memory>
#include <tonnage/storage.hpp>
#include <vector>

namespace tonnage::residency {

/// The checksums of those of a model's weights that are watched. A `stream` is empty for the host.
class Watches {
 public:
  explicit Watches(std::size_t weights) : watches_(weights) {}

  /// Comes before a copy's use, and `end` when it leaves.
  void begin(std::size_t weight, const Storage& copy, const Stream& stream);
  void end(std::size_t weight, const Storage& copy, const Stream& stream);
  /// Whether a last sum was taken since the previous call, and differs from the first.
  bool was_written(std::size_t weight);

 private:
  struct Sum {
    void take(const Storage& copy, const Stream& stream);

    /// Lists `detail::CrcTile`s. For a GPU it is pinned.
    Storage list;
    Event taken;
  };
  struct Watch {
    Sum first;
    Sum last;
    bool has_last = false;
  };

  std::vector<std::unique_ptr<Watch>> watches_;
};

}  // namespace tonnage::residency
