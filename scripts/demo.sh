#!/usr/bin/env bash
# Loads a checkpoint as bfloat16, on the GPU if there is one. Usage: demo.sh BUILD_DIR [MODEL]
set -euo pipefail
bin=$1/bin
model=${2:-$1/demo.safetensors}

if (($# < 2)); then
  echo "Writing a checkpoint of random weights to $model"
  "$bin/make_demo_checkpoint" "$model"
fi

info=$("$bin/tonnage" info)
device=cpu
if grep -q '^cuda:0 ' <<<"$info"; then
  device=cuda
fi
printf '\n$ tonnage info\n%s\n' "$info"
printf '\n$ tonnage load %q --device %s --dtype bfloat16\n' "$model" "$device"
"$bin/tonnage" load "$model" --device "$device" --dtype bfloat16
