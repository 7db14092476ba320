# shellcheck shell=bash
# Sourced by ./run, from the repository's root: installs what is missing, and says so.

need_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu. Install the like of these yourself: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  echo "Installing missing packages: ${missing[*]}" >&2
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

need_build_packages() {
  need_packages g++ cmake ninja-build pkg-config libabsl-dev libgrpc++-dev libprotobuf-dev protobuf-compiler \
    protobuf-compiler-grpc prometheus-cpp-dev libcivetweb-dev libcurl4-openssl-dev zlib1g-dev libssl-dev \
    libcli11-dev libspdlog-dev nlohmann-json3-dev libgtest-dev libgmock-dev
}

tools=${NORMD_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/normd}

# Puts a virtual environment with these requirements first on PATH.
need_python() {
  local requirements=$1 venv
  venv=$tools/$(basename "$requirements" .txt)
  if ! cmp -s "$requirements" "$venv/installed.txt"; then
    echo "Installing $requirements into $venv" >&2
    need_packages python3 python3-venv
    python3 -m venv "$venv"
    "$venv/bin/pip" install -q -r "$requirements"
    cp "$requirements" "$venv/installed.txt"
  fi
  PATH=$venv/bin:$PATH
}

# Debian 12 and Ubuntu 24.04 have no package of it.
need_grpcurl() {
  PATH=$PATH:$tools/conda/bin
  command -v grpcurl >/dev/null && return
  if command -v micromamba >/dev/null; then
    echo "Installing grpcurl from conda-forge into $tools/conda" >&2
    micromamba create -q -y -p "$tools/conda" -c conda-forge grpcurl
  else
    echo "Neither grpcurl nor micromamba is on PATH, so grpcurl's tests will be skipped." >&2
  fi
}
