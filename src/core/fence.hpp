#pragma once

#include <memory>
#include <tonnage/stream.hpp>

#include "core/sure_allocator.hpp"

namespace tonnage::detail {

/// Something that must be over before memory is reused: a stream's work so far, or a graph's life.
/// It never queries or waits for a stream that is being captured. A default one has passed.
class Fence {
 public:
  Fence() = default;
  /// Any stream, even a forgotten one or another thread's. If its place can't be marked now, it
  /// is marked at a later call, behind more work.
  explicit Fence(const Stream& stream) noexcept;

  /// Passes once the graph that `stream` is being captured into and its executables are gone.
  static Fence of_graph(const Stream& stream);
  /// Passes once the token has expired.
  static Fence of_token(std::weak_ptr<const void> token);
  bool is_same_graph(const Fence& other) const {
    return !graph_.owner_before(other.graph_) && !other.graph_.owner_before(graph_);
  }

  /// Whether a capture has so far kept it from marking its place.
  bool is_unmarked() const { return static_cast<bool>(unmarked_); }

  /// Doesn't wait. A failed query counts as no: keeping memory is safer than reusing it.
  bool passed() noexcept;
  /// Waits for queued work, but not for a capture to end or a graph to go. Returns `passed()`.
  bool wait();

 private:
  bool mark();

  Stream unmarked_;
  Event event_;
  std::weak_ptr<const void> graph_;
};

using Fences = SureVector<Fence>;

/// Drops fences that have passed, and says whether that was all of them.
bool have_passed(Fences& fences) noexcept;

}  // namespace tonnage::detail
