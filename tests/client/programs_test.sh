#!/usr/bin/env bash
# normd and normctl as a user runs them. Takes the folder that holds both.
set -euo pipefail
bin=$(realpath "$1")
# shellcheck source=scripts/server.sh
source "$(dirname "$0")/../../scripts/server.sh"
start_server "$bin/normd"
cd "$scratch"

# expect ok|fails PATTERN COMMAND...
expect() {
  local wanted=$1 pattern=$2 outcome=ok output
  shift 2
  output=$(timeout 60 "$@" 2>&1) || outcome=fails
  if [[ $outcome != "$wanted" || ! $output =~ $pattern ]]; then
    printf 'FAILED: %s\nexpected it %s with /%s/, got:\n%s\n' "$*" "$wanted" "$pattern" "$output"
    exit 1
  fi
}

ctl=$bin/normctl
expect ok 'using (cpu|cuda:0) \(.+\): (no GPU: .+|every GPU)' cat "$server_log"
expect ok 'device +(cpu|cuda:0)' "$ctl" info
expect ok '"max_message_bytes": "545259520"' "$ctl" info --json
expect ok 'y +float32 \[2, 8, 16\]: mean [-0-9.e]+, deviation 1,' \
  "$ctl" forward --sample 2x8x16 --kind group --groups 2 -o y.npy --out-saved-mean mean.npy \
  --out-saved-inv-variance inv.npy
expect ok '"dtype": "bfloat16"' "$ctl" forward y.npy --kind rms --axes=-2,-1 --dtype bfloat16 --json
expect ok 'dbias +float32 \[8\]' "$ctl" backward --sample 2x8x16 --dy y.npy --kind group --groups 2 \
  --saved-mean mean.npy --saved-inv-variance inv.npy --out-dbias dbias.npy
expect ok 'shard +float64 \[8, 3\]: 32 ' "$ctl" moments y.npy --kind batch -o shard.npy
expect ok 'deviation 1,' "$ctl" forward y.npy --kind batch --moments shard.npy,shard.npy
expect ok 'saved_mean' "$ctl" forward y.npy --kind batch --sync-group g --sync-size 1
expect ok 'p50 [0-9]+ us, p99 [0-9]+ us' "$ctl" bench y.npy --kind instance --callers 2 --seconds 0.1

expect fails 'INVALID_ARGUMENT: norm.groups is 3' "$ctl" forward y.npy --kind group --groups 3
expect fails 'absent.npy: No such file' "$ctl" forward absent.npy --kind batch
expect fails 'nowhere/y.npy: No such file' "$ctl" forward y.npy --kind batch -o nowhere/y.npy
expect fails 'unix:none.sock is unavailable' "$ctl" info --server unix:none.sock

small=(--device cpu --host-memory 64MiB)
expect ok '--max-batch-bytes BYTES' "$bin/normd" --help
expect fails 'cannot use cuda:99' "$bin/normd" --device cuda:99
expect fails "--device lists 'gpu'" "$bin/normd" --device gpu
expect fails "'50051' is not HOST:PORT" "$bin/normd" --listen 50051
expect fails 'port is busy' "$bin/normd" "${small[@]}" --listen "$NORMD_SERVER" --metrics-listen 127.0.0.1:0
expect fails 'cannot serve metrics' "$bin/normd" "${small[@]}" --listen 127.0.0.1:0 --metrics-listen "$NORMD_SERVER"
stop_server

start_server "$bin/normd" "${small[@]}" --listen "unix:$scratch/normd.sock"
expect ok 'ran on cpu' "$ctl" forward y.npy --kind layer
expect fails 'another server' "$bin/normd" "${small[@]}" --listen "$NORMD_SERVER" --metrics-listen 127.0.0.1:0
stop_server
echo 'programs_test passed'
