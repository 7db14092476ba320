# shellcheck shell=bash
# Sourced by scripts that need a server for a moment. It stops when they exit.

scratch=$(mktemp -d)
server_log=$scratch/normd.log
server_pid=
trap 'stop_server || true; rm -rf "$scratch"' EXIT

# start_server NORMD [FLAG...] takes free ports, and exports NORMD_SERVER and NORMD_METRICS.
start_server() {
  [[ $* == *--listen* ]] || set -- "$@" --listen 127.0.0.1:0
  : >"$server_log"
  "$@" --metrics-listen 127.0.0.1:0 2>>"$server_log" &
  server_pid=$!
  until grep -q 'listening on' "$server_log"; do
    if ! kill -0 "$server_pid" 2>/dev/null; then
      cat "$server_log" >&2
      return 1
    fi
    sleep 0.05
  done
  NORMD_SERVER=$(sed -n 's/.*listening on //p' "$server_log")
  NORMD_METRICS=$(sed -n 's/.*metrics at //p' "$server_log")
  export NORMD_SERVER NORMD_METRICS
}

# Fails unless the server exits cleanly.
stop_server() {
  local pid=$server_pid
  server_pid=
  [[ -z $pid ]] || { kill "$pid" 2>/dev/null && wait "$pid"; }
}
