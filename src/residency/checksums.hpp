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

class Checksums {
 public:
  /// Takes the first sum. `stream` is empty for memory on the host.
  Checksums(const Storage& copy, const Stream& stream);

  void take_last(const Storage& copy, const Stream& stream);
  /// Whether a last sum was taken since the previous call, and differs from the first.
  bool differ();

 private:
  struct Sum {
    /// Lists `detail::CrcTile`s. For a GPU it is pinned.
    Storage tiles;
    Event taken;
  };

  static void take(Sum& sum, const Storage& copy, const Stream& stream);

  Sum first_;
  Sum last_;
  bool has_last_ = false;
};

/// The checksums of those of a model's weights that are watched.
class Watches {
 public:
  explicit Watches(std::size_t weights) : sums_(weights) {}

  /// Comes before a copy's use, and `end` when it leaves.
  void begin(std::size_t weight, const Storage& copy, const Stream& stream) {
    if (!sums_[weight]) {
      sums_[weight] = std::make_unique<Checksums>(copy, stream);
    }
  }
  void end(std::size_t weight, const Storage& copy, const Stream& stream) {
    sums_[weight]->take_last(copy, stream);
  }
  bool was_written(std::size_t weight) { return sums_[weight] && sums_[weight]->differ(); }

 private:
  std::vector<std::unique_ptr<Checksums>> sums_;
};

}  // namespace tonnage::residency
