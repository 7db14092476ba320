# shellcheck shell=bash
# Sourced by ./run: the builds beside the usual one. Each is for the CPU, in its own folder of $build.
# shellcheck disable=SC2154

other_build() {
  local folder=$build/$1 targets
  read -ra targets <<<"$2"
  shift 2
  need_build_packages
  # With a file for each target, gRPC's and Abseil's headers are parsed far less often.
  cmake -S . -B "$folder" -G Ninja --log-level=WARNING -DNORMD_CUDA=OFF \
    -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 "$@" >&2
  cmake --build "$folder" --parallel "$(nproc)" --target "${targets[@]}" >&2
}

# clang also checks the lock annotations, and its warnings are errors. Instrumented loops cannot be vectorized.
clang_build() {
  local name=$1 wanted=$2 flags=$3
  shift 3
  need_packages clang-19 libclang-rt-19-dev llvm-19
  other_build "$name" "$wanted" -DCMAKE_C_COMPILER=clang-19 -DCMAKE_CXX_COMPILER=clang++-19 \
    -DCMAKE_CXX_FLAGS="$flags -gline-tables-only -Wno-pass-failed" -DNORMD_WERROR=ON -DNORMD_TCMALLOC=OFF "$@"
}

memory_checks='-fsanitize=address,undefined -fno-sanitize-recover=all'

sanitize() {
  export NORMD_TEST_THINNING=${NORMD_TEST_THINNING:-2}
  clang_build asan all "$memory_checks"
  ctest --test-dir "$build/asan" --parallel 2 --output-on-failure --no-tests=error
  clang_build tsan engine_test -fsanitize=thread
  # Its shadow memory does not fit some kernels' address randomization.
  TSAN_OPTIONS=suppressions=$PWD/tests/server/tsan.supp \
    setarch -R "$build/tsan/bin/engine_test" --gtest_brief=1 --gtest_repeat=5
}

# fuzz SECONDS runs the fuzzers side by side. What they find stays in $build/fuzz.
fuzz() {
  clang_build fuzz 'npy_fuzzer safetensors_fuzzer token_fuzzer wire_fuzzer write_seeds' "$memory_checks -fsanitize=fuzzer-no-link" -DNORMD_FUZZ=ON
  local name failed=0
  local -A pids
  mkdir -p "$build/fuzz/corpus"
  cd "$build/fuzz/corpus" || return
  ../bin/write_seeds
  cd ..
  for name in npy safetensors token wire; do
    "bin/${name}_fuzzer" -max_total_time="${1:-600}" -max_len=2048 -timeout=20 "corpus/$name" 2>"$name.log" &
    pids[$name]=$!
  done
  for name in npy safetensors token wire; do
    if wait "${pids[$name]}"; then tail -n 2 "$name.log"; else tail -n 60 "$name.log" && failed=1; fi
  done
  return "$failed"
}

# The service's tests against conda-forge's current gRPC and protobuf.
newest() {
  local prefix=$tools/newest
  need_conda newest gxx_linux-64 libgrpc libprotobuf libabseil prometheus-cpp cli11 spdlog nlohmann_json \
    gtest gmock openssl zlib libcurl libzip || return 0
  other_build newest 'normd normctl engine_test service_test' -DCMAKE_PREFIX_PATH="$prefix" -DNORMD_TCMALLOC=OFF \
    -DCMAKE_C_COMPILER="$prefix/bin/x86_64-conda-linux-gnu-gcc" -DCMAKE_CXX_COMPILER="$prefix/bin/x86_64-conda-linux-gnu-g++"
  NORMD_TEST_THINNING=${NORMD_TEST_THINNING:-2} ctest --test-dir "$build/newest" --output-on-failure --no-tests=error \
    -R 'engine_test|service_test|programs_test'
  need_python tests/interop/peers.txt
  python -m pip install -q --force-reinstall --no-deps ./client/python
  # The image has gRPC read its sockets in another way, so the tests of sharing run that way.
  GRPC_EXPERIMENTS=$(sed -n 's/^ENV GRPC_EXPERIMENTS=//p' deploy/Dockerfile) \
    NORMD_BUILD_DIR=$build/newest python -m pytest -q -rs tests/interop/test_sharing.py
}
