#!/usr/bin/env bash
# Fuzzes the parsers, one after another, and stops at the first finding.
# Usage: fuzz.sh [SECONDS_EACH [FORMAT...]], where a format is one of `formats` below.
# `build/fuzz/bin/fuzz_FORMAT FILE` repeats a finding from build/fuzz/findings.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=${1:-1200}
formats=("${@:2}")
((${#formats[@]})) || formats=(safetensors index npy pytorch distributed gguf schemes)
if [[ ! $seconds =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: fuzz.sh [SECONDS_EACH [safetensors|index|npy|pytorch|distributed|gguf|schemes ...]]" >&2
  exit 1
fi
build=build/fuzz

scripts/install_packages.sh clang libclang-rt-dev llvm
make configure PRESET=fuzz
cmake --build $build --target make_seeds "${formats[@]/#/fuzz_}"
$build/bin/make_seeds $build/corpus
mkdir -p $build/findings

# Saves wait for the disk, so their files go in memory where they can.
scratch=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d)
trap 'rm -rf "$scratch"' EXIT
for format in "${formats[@]}"; do
  TMPDIR=$scratch "$build/bin/fuzz_$format" "$build/corpus/$format" -max_total_time="$seconds" \
    -max_len=4096 -timeout=10 -malloc_limit_mb=64 -print_final_stats=1 \
    -artifact_prefix="$build/findings/$format-"
done
