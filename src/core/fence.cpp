#include "core/fence.hpp"

#include <tonnage/interop/cleanup.hpp>

#include "core/stream_state.hpp"

namespace tonnage::detail {

Fence::Fence(const Stream& stream) noexcept : unmarked_(stream) {  // NOLINT(*-pass-by-value)
  attempt([&] { mark(); });
}

Fence Fence::of_graph(const Stream& stream) {
  return of_token(backend().graph_token(native(stream)));
}

Fence Fence::of_token(std::weak_ptr<const void> token) {
  Fence fence;
  fence.graph_ = std::move(token);
  return fence;
}

bool Fence::mark() {
  if (unmarked_) {
    Backend& gpus = backend();
    StreamState& state = state_of(unmarked_);
    const std::lock_guard lock(state.mutex);
    if (state.capturing()) {
      return false;
    }
    if (!state.accepts_work() || !gpus.idle(state.ref)) {
      event_ = state.record();
    }
  }
  unmarked_ = {};
  return true;
}

bool Fence::passed() noexcept {
  bool result = false;
  attempt([&] { result = graph_.expired() && mark() && event_.done(); });
  return result;
}

bool Fence::wait() {
  if (!graph_.expired() || !mark()) {
    return false;
  }
  event_.synchronize();
  return true;
}

bool have_passed(Fences& fences) noexcept {
  while (!fences.empty() && fences.back().passed()) {
    fences.pop_back();
  }
  return fences.empty();
}

}  // namespace tonnage::detail
