#pragma once

namespace tonnage::test {

/// What fails: `operator new`, a system call, a backend call, or all backend calls for good. With
/// `kill`, the process dies at a system call.
enum class Source { heap, system, gpu, lost_gpu, kill };

/// Counts a call of this kind, and says whether it is to fail.
bool must_fail(Source source) noexcept;

/// While this is set, no file with a name gets another, as on FAT and in most object stores.
inline bool lacks_hard_links = false;

/// Imitates a mounted bucket, which has no rename and writes a file only at its end.
inline bool writes_only_in_order = false;

}  // namespace tonnage::test
