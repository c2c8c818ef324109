#pragma once

#include <gtest/gtest.h>
#include <sys/single_threaded.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <functional>

namespace tonnage::test {

/// Runs `checks` in a child made by a plain fork, and says whether they all passed.
inline testing::AssertionResult passes_in_a_fork(const std::function<void()>& checks) {
#ifdef __SANITIZE_ADDRESS__
  if (__libc_single_threaded == 0) {
    usleep(200'000);  // Its allocator isn't safe across a fork, and starting threads use it.
  }
#endif
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    EXPECT_NO_THROW(checks());
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  int status = -1;
  if (child < 0 || waitpid(child, &status, 0) != child || status != 0) {
    return testing::AssertionFailure() << "the child's status is " << status;
  }
  return testing::AssertionSuccess();
}

}  // namespace tonnage::test
