#!/usr/bin/env bash
# Every linter on all code. ./run lint installs them and builds first.
set -euo pipefail
build=$1 clang_tidy=$2

sources() { git ls-files --cached --others --exclude-standard "$@"; }

sources '*.c' '*.cc' '*.h' '*.cu' '*.cuh' | xargs clang-format-19 --dry-run --Werror
sources '*.sh' run .ci/run | xargs shellcheck -x
buf lint proto
for released in tests/compat/*/proto.json; do buf breaking proto --against "$released"; done
ruff check -q
ruff format -q --check
python -m mypy bench client/python/src kernels/python/src client/python/hatch_build.py
[[ -z $(gofmt -l client/examples) ]]
rubocop --only Lint,Layout --format quiet client/examples

# clang-tidy reads one file at a time, so it needs a build without unity files.
# It cannot parse this CUDA; there, nvcc's warnings are errors.
cmake -S . -B "$build/tidy" -G Ninja -DNORMD_UNITY_TESTS=OFF -DNORMD_FUZZ=ON --log-level=WARNING >/dev/null
cmake --build "$build/tidy" --target normd_generated normd_server_generated >/dev/null
sed -i -E 's/ -(Wno-maybe-uninitialized|Wno-restrict|fopenmp)\b(-simd)?//g' "$build/tidy/compile_commands.json"
sed -n "s|.*\"file\": \"$PWD/\(.*\.cc\)\".*|\1|p" "$build/tidy/compile_commands.json" | grep -v '\.pb\.cc$' | sort -u |
  xargs -P "$(nproc)" -n 1 "$clang_tidy" -p "$build/tidy" --quiet \
    --extra-arg={-Wthread-safety,-Wno-unknown-pragmas,-fno-caret-diagnostics}
echo 'lint passed'
