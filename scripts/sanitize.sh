#!/usr/bin/env bash
# Builds without CUDA, and runs the C and C++ tests under sanitizers. Usage: sanitize.sh asan|tsan
set -euo pipefail
preset=$1

# The sanitizers are slow on bulk data, and the build with CUDA runs every test.
skipped='Huge|With1Threads|With8Threads|AcrossChunks'
if [[ $preset == asan ]]; then
  # AddressSanitizer's own allocator can hang in a child that is forked while another thread uses it.
  skipped+='|ThoughAnotherThreadWasUsingIt|KilledAtEach'
else
  # These fork, or start no threads but the library's workers, which smaller tests run too.
  skipped+='|Fork|EveryPair|LargerThanAll|Overlapping|Pitched|AnyAllocator|StagingStays|ConvertBetweenThem|^example'
  skipped+='|GiveTheSameBytes|ConvertAndNotice|GivesBackEvery|OnlyTheBytes|ConvertsLargeAndSmall|AreFoundAnywhere|Views\.'
  # By default, it sleeps for a second at the end of each test that has started the workers.
  export TSAN_OPTIONS=atexit_sleep_ms=0
fi
make test PRESET="$preset" PYTHON= CTEST_FLAGS="--exclude-regex '$skipped'"
