#include "io/reporter.hpp"

#include <unordered_set>

namespace tonnage::io {

cpu::OverflowWatch* Reporter::expect(const TensorInfo& tensor, std::size_t size, DType to) {
  total_ += size * element_size(tensor.dtype);
  if (!on_overflow_ || !cpu::OverflowWatch::can_overflow(to, tensor.dtype)) {
    return nullptr;
  }
  return &watched_.emplace_back(tensor, to).watch;
}

void Reporter::finish() const {
  std::unordered_set<const TensorInfo*> told;
  for (const auto& [tensor, watch] : watched_) {
    if (watch.has_seen() && told.insert(&tensor).second) {
      on_overflow_(tensor.name);
    }
  }
  report_all();
}

void Reporter::report(std::size_t done) const {
  if (progress_ && !progress_(done, total_)) {
    throw CancelledError(what_ + " was cancelled");
  }
}

}  // namespace tonnage::io
