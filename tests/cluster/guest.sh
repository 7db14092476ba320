#!/usr/bin/env bash
# Runs inside the guest that boot.sh starts. Each argument names a part.
set -Eeuo pipefail
cd /test

say() { echo "[${SECONDS}s] $*"; }

# eventually SECONDS COMMAND...
eventually() {
  local limit=$((SECONDS + $1))
  shift
  until "$@" >/tmp/last 2>&1; do
    ((SECONDS < limit)) || { cat /tmp/last && return 1; }
    sleep 2
  done
}

# says TEXT COMMAND... passes if the command prints the text, whatever its status.
says() {
  local printed
  printed=$("${@:2}" 2>&1) || true
  [[ $printed == *"$1"* ]] || { echo "expected \"$1\" in: $printed" && return 1; }
}

# Gives an image of one program of the guest's, since no registry can be reached.
image_of() {
  local name=$1 program=$2 entry=$3
  { echo "$program" && { ldd "$program" 2>/dev/null || true; } | awk '{ for (i = 1; i < NF; ++i) if ($i ~ /^\//) print $i }'; } |
    tar -chT - 2>/dev/null | docker import -c "ENTRYPOINT $entry" - "$name" >/dev/null
}

trap 'echo "failed at ${BASH_SOURCE[0]}:$LINENO: $BASH_COMMAND"' ERR
small=(--sample 2x8x64 --kind instance)
# shellcheck disable=SC2034  # The parts use it.
verified=(bench "${small[@]}" --verify --seconds 2)

dpkg -i normd_*.deb >/dev/null
eventually 120 docker info
docker load -q -i normd-image.tar
for part in "$@"; do
  # shellcheck source=/dev/null
  source "$part.sh"
done
echo "cluster passed in ${SECONDS}s"
