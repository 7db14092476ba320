#!/usr/bin/env bash
# A bundle's tests. A missing GPU fails them.
#   test             everything
#   test sanitize    the kernels under compute-sanitizer, on fewer random problems
set -euo pipefail
cd "$(dirname "$0")"
export NORMD_REQUIRE_GPU=${NORMD_REQUIRE_GPU:-1}

sanitize() {
  compute-sanitizer --tool "$1" --error-exitcode 1 libexec/kernels_test --gtest_brief=1 \
    --gtest_filter='GpuTest.*:RandomTest.*/Gpu:EdgesTest.*/Gpu:FusionsTest.*/Gpu:ShardsTest.*/Gpu'
}

if [[ ${1:-} == sanitize ]]; then
  export LD_LIBRARY_PATH=$PWD/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  NORMD_TEST_THINNING=4 sanitize memcheck
  # synccheck misreports barriers past a cluster's eighth block.
  NORMD_TEST_THINNING=4 NORMD_TEST_MAX_CLUSTER_BLOCKS=8 sanitize synccheck
  NORMD_TEST_THINNING=20 sanitize racecheck
  exit
fi
for program in bin/*_test; do "$program" --gtest_brief=1; done
tests/client/programs_test.sh bin
