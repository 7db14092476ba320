#!/usr/bin/env bash
# A bundle's tests. A missing GPU fails them.
#   test             everything
#   test sanitize    the kernels under compute-sanitizer, on fewer random problems
set -euo pipefail
cd "$(dirname "$0")"
export NORMD_REQUIRE_GPU=${NORMD_REQUIRE_GPU:-1}

if [[ ${1:-} == sanitize ]]; then
  export LD_LIBRARY_PATH=$PWD/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  for tool in memcheck:4 racecheck:20; do
    NORMD_TEST_THINNING=${tool#*:} compute-sanitizer --tool "${tool%:*}" --error-exitcode 1 \
      libexec/kernels_test --gtest_brief=1 --gtest_filter='GpuTest.*:RandomTest.*/Gpu:EdgesTest.*/Gpu:FusionsTest.*/Gpu'
  done
  exit
fi
for program in bin/*_test; do "$program" --gtest_brief=1; done
tests/client/programs_test.sh bin
