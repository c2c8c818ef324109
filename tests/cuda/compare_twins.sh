#!/usr/bin/env bash
# Compares what ptxas gives each pair of kernels in twins.cuh. Usage: compare_twins.sh NVCC
set -euo pipefail
here=$(dirname "$0")

"$1" -std=c++20 -DNDEBUG -arch=sm_90 -cubin --resource-usage -I"$here/../../include" \
  -include "$here/twins.cuh" -x cu /dev/null -o /dev/null 2>&1 | awk '
  /Compiling entry/ { split($0, quoted, "\047"); kernel = quoted[2] }
  /bytes stack frame/ { stack[kernel] = $1 }
  /Used .* registers/ { registers[kernel] = $5 }
  # A thread gets its registers eight at a time.
  function taken(name) { return int((registers[name] + 7) / 8) }
  function holds(pair, extra_stack, ours, plain) {
    ours = pair "_local"; plain = pair "_plain"
    printf "%s: %d registers and %d bytes of stack; with a plain array, %d and %d\n",
      pair, registers[ours], stack[ours], registers[plain], stack[plain]
    return registers[ours] > 0 && taken(ours) <= taken(plain) &&
      stack[ours] <= stack[plain] + extra_stack
  }
  # Where the elements are on the stack, so is the size, and frames are multiples of 8 bytes.
  END { exit holds("reverse", 0) + holds("gather", 0) + holds("filter", 8) != 3 }'
