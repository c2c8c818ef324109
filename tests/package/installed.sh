#!/usr/bin/env bash
# Installs a build, moves the result, and uses it from another folder. Usage: installed.sh BUILD_DIR
set -euo pipefail
consumer=$(dirname "$0")/consumer
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cmake --install "$1" --prefix "$work/first" >/dev/null
prefix=$work/moved
mv "$work/first" "$prefix"
lib=$(dirname "$(find "$prefix" -name libtonnage.so)")

echo "With find_package"
cmake -G Ninja -S "$consumer" -B "$work/build" -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
cmake --build "$work/build"
"$work/build/cpp/in_cpp"
"$work/build/cpp/in_old_cpp"
"$work/build/in_c"

echo "With pkg-config"
export PKG_CONFIG_PATH=$lib/pkgconfig
strict=(-Wall -Wextra -Wpedantic -Werror "-Wl,-rpath,$lib" -o "$work/program")
read -ra flags < <(pkg-config --cflags --libs tonnage)
g++ -std=c++20 "${strict[@]}" "$consumer/cpp/main.cpp" "${flags[@]}" -MD -MF "$work/headers"
"$work/program"
read -ra flags < <(pkg-config --cflags --libs tonnage-thc)
gcc -std=c99 "${strict[@]}" "$consumer/main.c" "${flags[@]}"
"$work/program"
"$prefix/bin/tonnage" info

echo "Headers, libraries and names that should not be there"
strays=$(
  grep -Eo '\S*/(cuda[^/]*|fmt|hwy|nlohmann)/\S*' "$work/headers" || true
  ldd "$prefix/bin/tonnage" "$lib"/libtonnage{,_thc}.so |
    awk -v ours="$prefix/" '/^\s+lib(hwy|fmt|pugixml|curl|cuda|tonnage)/ && index($3, ours) != 1'
  nm -DCj --defined-only "$lib/libtonnage.so" |
    awk '!/^(tn_|((typeinfo|typeinfo name|vtable) for )?tonnage::)/ ||
         /^[a-z ]*tonnage::(c|cpu|cuda|io|memory|transfer)::/'
  nm -Dj --defined-only "$lib/libtonnage_thc.so" | awk '!/^TH/'
)
echo "${strays:-None}"
[[ -z $strays ]]
readelf -d "$lib/libtonnage.so" | grep 'soname: \[libtonnage.so.[0-9.]*\]'
