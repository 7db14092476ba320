#!/usr/bin/env bash
# build_image.sh TOOLS PREFIX [CMAKE FLAG...]
# Builds normd and normctl with the conda environment TOOLS. It installs them into PREFIX with the
# libraries that they need from there, so that PREFIX runs by itself wherever it is put.
set -euo pipefail
tools=$1 prefix=$2
shift 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PATH=$tools/bin:$PATH
compiler=$tools/bin/x86_64-conda-linux-gnu

# shellcheck disable=SC2016  # The loader expands $ORIGIN.
cmake -S "$(dirname "$0")/.." -B "$work" -G Ninja -DNORMD_TESTS=OFF -DNORMD_PROFILABLE=OFF \
  -DCMAKE_PREFIX_PATH="$tools;$tools/targets/x86_64-linux" -DCMAKE_INSTALL_RPATH='$ORIGIN/../lib' \
  -DCMAKE_C_COMPILER="$compiler-gcc" -DCMAKE_CXX_COMPILER="$compiler-g++" \
  -DCMAKE_CUDA_HOST_COMPILER="$compiler-g++" "$@"
cmake --build "$work" --parallel "$(nproc)" --target normd normctl
cmake --install "$work" --prefix "$prefix" --component runtime --strip
mkdir -p "$prefix/lib"
LD_LIBRARY_PATH=$tools/lib ldd "$prefix"/bin/* | awk -v from="$tools/" 'index($3, from) == 1 { print $3 }' |
  sort -u | xargs cp -Lu -t "$prefix/lib"
"$compiler-strip" --strip-debug "$prefix"/lib/libstdc++.so*
