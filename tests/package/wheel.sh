#!/usr/bin/env bash
# Builds a wheel, and uses it in a new environment elsewhere. Usage: wheel.sh PYTHON [PIP_OPTION...]
set -euo pipefail
if [[ -z ${TONNAGE_TEST_ALL:-} ]]; then
  echo "skipped: this compiles the library again, so only make test-all runs it"
  exit 77
fi
source=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$source/scripts/build_wheel.sh" "$1" . "${@:2}"
"$1" -m venv env
env/bin/pip install --quiet --disable-pip-version-check --no-index tonnage-*manylinux*.whl
env/bin/python -I -c '
import pathlib, tonnage as tn
tn.save("a.safetensors", {"a": tn.Storage([1, 2])}, dtype="bfloat16")
assert tn.load("a.safetensors")["a"].tolist() == [1, 2]
assert pathlib.Path(tn.get_include(), "tonnage/python.h").exists()
assert pathlib.Path(tn.get_library()).exists()'
env/bin/tonnage inspect a.safetensors | grep bfloat16

echo "Libraries that should have come from the wheel"
package=$(echo "$work"/env/lib/python3*/site-packages/tonnage)
[[ -f $package/py.typed && -f $package/_core.pyi && -f $package/torch/_allocator.cpp ]]
strays=$(ldd "$package"/_core*.so "$package/bin/tonnage" |
  awk -v ours="$package/" '/^\s+lib(hwy|fmt|deflate|pugixml|curl|cuda|tonnage)/ && index($3, ours) != 1')
echo "${strays:-None}"
[[ -z $strays ]]
