// Stand-ins for the C library's system calls, which can be made to fail with EIO. They catch the
// calls of std::filesystem too. Those that only release, such as `close`, are left alone.
#include <dlfcn.h>

#include <cerrno>
#include <cstdio>
#include <string_view>

#include "faults/source.hpp"

namespace {

// On 64-bit Linux, all these calls' arguments and results travel in integer registers.
using Call = long (*)(long, long, long, long, long, long);

/// The error that the file system being imitated gives for a call, or 0.
int refusal_of(std::string_view call, long descriptor, long fourth, long fifth) {
  if (tonnage::test::lacks_hard_links && call == "linkat" && static_cast<int>(fifth) == 0) {
    return EPERM;
  }
  if (tonnage::test::writes_only_in_order && call == "renameat") {
    return ENOSYS;
  }
  const bool is_out_of_order =
      tonnage::test::writes_only_in_order && call == "pwrite" &&
      fourth != reinterpret_cast<Call>(dlsym(RTLD_NEXT, "lseek"))(descriptor, 0, SEEK_END, 0, 0, 0);
  return is_out_of_order ? EINVAL : 0;
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses)
#define TONNAGE_FAILING(name, failure)                                             \
  [[gnu::visibility("default")]] long failing_##name(long, long, long, long, long, \
                                                     long) __asm__(#name);         \
  long failing_##name(long a, long b, long c, long d, long e, long f) {            \
    if (tonnage::test::must_fail(tonnage::test::Source::system)) {                 \
      errno = EIO;                                                                 \
      return failure;                                                              \
    }                                                                              \
    if (const int error = refusal_of(#name, a, d, e)) {                            \
      errno = error;                                                               \
      return failure;                                                              \
    }                                                                              \
    return reinterpret_cast<Call>(dlsym(RTLD_NEXT, #name))(a, b, c, d, e, f);      \
  }
// NOLINTEND(bugprone-macro-parentheses)

TONNAGE_FAILING(access, -1)
TONNAGE_FAILING(fallocate, -1)
TONNAGE_FAILING(fchmod, -1)
TONNAGE_FAILING(fchown, -1)
TONNAGE_FAILING(fcntl, -1)
TONNAGE_FAILING(fflush, -1)
TONNAGE_FAILING(fgetxattr, -1)
TONNAGE_FAILING(flock, -1)
TONNAGE_FAILING(fopen, 0)
TONNAGE_FAILING(fremovexattr, -1)
TONNAGE_FAILING(fsetxattr, -1)
TONNAGE_FAILING(fstat, -1)
TONNAGE_FAILING(fstatat, -1)
TONNAGE_FAILING(fstatfs, -1)
TONNAGE_FAILING(fsync, -1)
TONNAGE_FAILING(ftruncate, -1)
TONNAGE_FAILING(getcwd, 0)
TONNAGE_FAILING(getxattr, -1)
TONNAGE_FAILING(linkat, -1)
TONNAGE_FAILING(lstat, -1)
TONNAGE_FAILING(madvise, -1)
TONNAGE_FAILING(memfd_create, -1)
TONNAGE_FAILING(mincore, -1)
TONNAGE_FAILING(mkdir, -1)
TONNAGE_FAILING(mmap, -1)
TONNAGE_FAILING(mprotect, -1)
TONNAGE_FAILING(msync, -1)
TONNAGE_FAILING(open, -1)
TONNAGE_FAILING(openat, -1)
TONNAGE_FAILING(opendir, 0)
TONNAGE_FAILING(posix_fallocate, EIO)
TONNAGE_FAILING(pread, -1)
TONNAGE_FAILING(pthread_create, EAGAIN)
TONNAGE_FAILING(pwrite, -1)
TONNAGE_FAILING(readdir, 0)
TONNAGE_FAILING(readlink, -1)
TONNAGE_FAILING(renameat, -1)
TONNAGE_FAILING(stat, -1)
TONNAGE_FAILING(sync_file_range, -1)
TONNAGE_FAILING(unlinkat, -1)
