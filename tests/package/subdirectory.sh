#!/usr/bin/env bash
# Builds a project that has Tonnage as a subdirectory. Usage: subdirectory.sh BUILD_DIR
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

cmake -G Ninja -S "$here/consumer" -B "$1" -DTONNAGE_SOURCE="$here/../.." -DTONNAGE_CUDA=OFF \
  -DCMAKE_UNITY_BUILD=ON
cmake --build "$1"
"$1/cpp/in_cpp"
"$1/cpp/in_old_cpp"
"$1/in_c"
