#!/usr/bin/env bash
# Builds a manylinux wheel for an interpreter. Usage: build_wheel.sh PYTHON FOLDER [PIP_OPTION...]
set -euo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for other GPUs.
export CUDAARCHS=${CUDAARCHS:-75-virtual;80-real;90-real}

"$1" -m venv "$work/env"
export PATH=$work/env/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1
pip install --quiet auditwheel patchelf
pip wheel --quiet --no-deps --wheel-dir "$work" "${@:3}" "$source"
# It checks what the libraries need of the system, and names the oldest glibc that has that.
auditwheel repair --wheel-dir "$2" "$work"/tonnage-*.whl
