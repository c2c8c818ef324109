#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#include <tonnage/error.hpp>
#endif

namespace tonnage::cpu {

/// While it lives, the thread rounds to nearest even, keeps subnormals and doesn't trap. Programs
/// change all three: loading one library that was built with -ffast-math can be enough.
class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

#ifdef __x86_64__  // <cfenv> would save the x87 state too, which costs more than a small copy.
  DefaultFloatMode() { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultFloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#else
  DefaultFloatMode() {
    if (std::fegetenv(&saved_) != 0 || std::fesetenv(FE_DFL_ENV) != 0) {
      throw Error("can't set the default floating-point mode");
    }
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

}  // namespace tonnage::cpu
