#!/usr/bin/env bash
# Packs the programs and tests with their libraries, for a GPU host without gRPC.
set -euo pipefail
build=$1
root=$build/bundle/normd
rm -rf "$root"
mkdir -p "$root"/{bin,libexec,lib,proto,tests/client,scripts}

for program in "$build"/bin/*; do
  name=$(basename "$program")
  strip -o "$root/libexec/$name" "$program"
  # glibc and the compiler's own libraries are the host's to provide.
  ldd "$program" | awk '/=> \// { print $3 }' |
    { grep -vE '/lib(c|m|dl|pthread|rt|resolv|stdc\+\+|gcc_s)\.so' || true; } | xargs -r cp -Lu -t "$root/lib"
  cat >"$root/bin/$name" <<'WRAPPER'
#!/bin/sh
root=$(dirname "$(dirname "$(readlink -f "$0")")")
LD_LIBRARY_PATH=$root/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} exec "$root/libexec/$(basename "$0")" "$@"
WRAPPER
  chmod +x "$root/bin/$name"
done

cp LICENSE "$root"
cp "$build/proto/normd.binpb" "$root/proto"
cp scripts/server.sh "$root/scripts"
cp scripts/bundle_test.sh "$root/test"
cp tests/client/programs_test.sh "$root/tests/client"
cp --parents bench/*/*.{py,csv,json} tests/interop/*.py "$root"
# Most programs hold the same kernels, which only a large dictionary stores once.
XZ_OPT='--lzma2=preset=2,dict=128MiB' tar -C "$build/bundle" -cJf "$build/normd-bundle.tar.xz" normd
echo "Wrote $build/normd-bundle.tar.xz. Unpack it on the GPU host and run normd/test."
