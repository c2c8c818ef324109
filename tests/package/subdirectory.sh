#!/usr/bin/env bash
# Configures a project that has Tonnage as a subdirectory, and for `make test-all` builds and runs it.
# Usage: subdirectory.sh BUILD_DIR
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

# Large batches and one SIMD target keep the build short.
cmake -G Ninja -S "$here/consumer" -B "$1" -DTONNAGE_SOURCE="$here/../.." -DTONNAGE_CUDA=OFF \
  -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=24 -DCMAKE_CXX_FLAGS=-DHWY_COMPILE_ONLY_STATIC
[[ -n ${TONNAGE_TEST_ALL:-} ]] || exit 0
cmake --build "$1"
"$1/cpp/in_cpp"
"$1/cpp/in_old_cpp"
"$1/in_c"
