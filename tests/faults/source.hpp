#pragma once

namespace tonnage::test {

/// What fails: `operator new`, a system call, a backend call, or all backend calls for good.
enum class Source { heap, system, gpu, lost_gpu };

/// Counts a call of this kind, and says whether it is to fail.
bool must_fail(Source source) noexcept;

}  // namespace tonnage::test
