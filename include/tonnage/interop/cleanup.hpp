#pragma once

#include <exception>

namespace tonnage::detail {

/// Runs a step of a release, which must not throw, and says whether it worked. Such steps fail
/// after a fork, during exit and on a broken GPU, where nobody is left to tell.
template <class Step>
bool attempt(const Step& step) noexcept {
  try {
    step();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

/// The base of a class whose objects can be neither copied nor moved.
struct Immovable {
  Immovable() = default;
  Immovable(const Immovable&) = delete;
  Immovable& operator=(const Immovable&) = delete;
};

/// Attempts `step` when the scope ends, in whichever way.
template <class Step>
class OnExit : Immovable {
 public:
  explicit OnExit(const Step& step) : step_(step) {}
  ~OnExit() { attempt(step_); }

 private:
  Step step_;
};

}  // namespace tonnage::detail
