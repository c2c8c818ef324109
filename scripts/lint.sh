#!/usr/bin/env bash
# Checks format and lint of all tracked code. Usage: lint.sh BUILD_DIR
set -euo pipefail
build=$1
# Earlier versions also search the system's headers, and take three times as long.
tidy=${CLANG_TIDY:-clang-tidy-22}

scripts/install_packages.sh git clang-format "$tidy"
scripts/python_linters.sh

git ls-files '*.c' '*.h' '*.cpp' '*.hpp' '*.cu' '*.cuh' | xargs clang-format --dry-run --Werror
build/lint-venv/bin/ruff format --check
build/lint-venv/bin/ruff check
build/lint-venv/bin/mypy python/tonnage python/_tonnage_vllm benchmarks scripts
python3 scripts/check_layers.py

# clang can't parse current CUDA headers as device code, so nvcc's warnings cover the .cu files.
# The adapters need other libraries' headers, and the consumer is a project of its own.
skipped='rivals/|tonnage/torch/|consumer/'
grep -q 'cuda/backend.cpp' "$build/compile_commands.json" || skipped+='|cuda/|benchmarks/'
grep -q 'python/src' "$build/build.ninja" || skipped+='|python/'
sources=$(git ls-files '*.c' '*.cpp' | grep -Ev "$skipped")

# In a unity build, batches stand in for the files that they include, so headers are parsed less often.
batches=$(sed -n 's|.*"file": "\(.*/Unity/.*\)".*|\1|p' "$build/compile_commands.json" |
  grep -v nanobind-static || true)
batched=$(printf %s "$batches" | xargs -rd '\n' sed -n 's|^#include "\(.*\)"|\1|p' |
  xargs -rd '\n' realpath --relative-to=.)
printf '%s\n' "$batches" "$sources" | grep . | grep -vxF "$batched" |
  xargs -d '\n' -P "$(nproc)" -n 1 "$tidy" --quiet -p "$build" 2> >(grep -v 'warnings generated' >&2)

# PyTorch compiles this one at first use. conda-forge's build for the CPU has the headers that it needs.
torch_headers=build/python-env/include
if [[ -d $torch_headers/c10/cuda ]] && nvcc=$(command -v nvcc); then
  "$tidy" --quiet --checks="clang-diagnostic-*" python/tonnage/torch/_allocator.cpp -- -std=c++20 -Wall -Wextra \
    -DC10_CUDA_NO_CMAKE_CONFIGURE_FILE -isystem "$torch_headers" \
    -isystem "$(dirname "$(realpath "$nvcc")")/../include" 2> >(grep -v 'warnings generated' >&2)
fi

# clang-tidy looks for unused using-declarations and namespace aliases in no included file.
for file in $batched; do
  for name in $(sed -nE 's/^(using [[:alnum:]_:]*::(\w+);|namespace (\w+) = ).*/\2\3/p' "$file"); do
    if (($(grep -cw "$name" "$file") == 1)); then
      echo "$file: error: '$name' is unused" >&2
      exit 1
    fi
  done
done
