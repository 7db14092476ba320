#!/usr/bin/env bash
# normd and normctl as a user runs them. Takes the folder that holds both.
set -euo pipefail
bin=$(realpath "$1")
# shellcheck source=scripts/server.sh
source "$(dirname "$0")/../../scripts/server.sh"
mix=$(realpath "$(dirname "$0")/../../bench/service/small.json")
start_server "$bin/normd" --allow-shared-memory "$scratch" --allow-cuda-ipc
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
expect ok '^SERVING$' "$ctl" health
expect ok '"status": "SERVING"' "$ctl" health --liveness --json
expect fails 'unix:none.sock is unavailable' "$ctl" health --server unix:none.sock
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
transports=(unary chunked stream shm handle)
! grep -q 'using cuda' "$server_log" || transports+=(cuda-ipc)
brief=(--seconds 0.2 --warmup 0 --verify --shm-prefix "$scratch")
cat >large.json <<'JSON'
[{"backward": true, "shape": [4, 32, 2048], "parameter_shape": [32], "dtype": "bfloat16",
  "norm": {"kind": "NORM_KIND_BATCH", "activation": "ACTIVATION_RELU"}}]
JSON
for transport in "${transports[@]}"; do
  for workload in "$mix" large.json; do
    expect ok 'verified +[1-9][0-9]* replies, 0 wrong' "$ctl" bench --workload "$workload" --transport "$transport" \
      --callers 3 --connections 2 "${brief[@]}"
  done
done
expect ok '"runs":\[\{"callers":1,"rate":100.0.*\{"callers":2,"rate":200.0' "$ctl" bench y.npy --kind rms \
  --callers 1,2 --rate 100,200 --json --html report.html "${brief[@]}"
expect ok 'normd [0-9.]+ on c.*rms norm on float32 \[2, 8, 16\].*<polyline.*p99\.9.*>2 callers<' cat report.html
expect ok '"server":\{.*"version":"[0-9.]+".*"dtype":"float32","shape":\[2,8,16\]' "$ctl" bench y.npy --kind rms \
  --json "${brief[@]}"
echo '[{"shape": [2], "norm": {"kind": "NORM_KIND_LAYER"}, "wieght": 2}]' >bad.json
expect fails 'bad.json, item 1: there is no key "wieght"' "$ctl" bench --workload bad.json
expect fails '--kind is required' "$ctl" bench y.npy

expect fails 'INVALID_ARGUMENT: norm.groups is 3' "$ctl" forward y.npy --kind group --groups 3
"$ctl" forward y.npy --kind rms -o direct.npy >/dev/null
"$ctl" forward - --kind rms -o - <y.npy >piped.npy 2>summary.txt
expect ok '^$' cmp direct.npy piped.npy
expect ok 'ran on' cat summary.txt
expect fails 'several tensors have the path -' "$ctl" backward - --dy - --kind rms
expect fails 'y.csv: this would be a .npy file' "$ctl" forward y.npy --kind rms -o y.csv
expect fails 'frobnicate' "$ctl" frobnicate
expect fails 'subcommand is required' "$ctl"
expect ok '^SERVING$' env no_proxy= http_proxy=http://127.0.0.1:1 "$ctl" health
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
(sleep 1 && kill -STOP "$server_pid") &
expect fails 'DEADLINE_EXCEEDED' "$ctl" bench y.npy --kind rms --transport stream --seconds 2 --timeout 0.5
kill -CONT "$server_pid"
expect fails 'another server' "$bin/normd" "${small[@]}" --listen "$NORMD_SERVER" --metrics-listen 127.0.0.1:0
stop_server
expect fails '--tls-cert requires --tls-key' "$bin/normd" --tls-cert y.npy
expect fails 'does not hold PEM' "$bin/normd" --tls-cert y.npy --tls-key y.npy
expect fails 'is not an absolute path' "$bin/normd" --allow-shared-memory normd-

# Two replicas restart in turn under load, and no call fails.
replicas=() addresses=()
trap 'kill "${replicas[@]}" 2>/dev/null || true; rm -rf "$scratch"' EXIT
for i in 0 1; do
  start_server "$bin/normd" "${small[@]}"
  replicas[i]=$server_pid addresses[i]=$NORMD_SERVER
done
"$ctl" bench --workload "$mix" --server "${addresses[0]},${addresses[1]}" --callers 8 --seconds 6 --verify >load.txt 2>&1 &
load=$!
for i in 0 1 0 1; do
  sleep 1
  server_pid=${replicas[i]}
  stop_server
  start_server "$bin/normd" "${small[@]}" --listen "${addresses[i]}"
  replicas[i]=$server_pid
done
wait "$load" || { cat load.txt && exit 1; }
echo 'programs_test passed'
