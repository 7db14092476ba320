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
  need_packages g++ ccache cmake ninja-build pkg-config libabsl-dev libgrpc++-dev libprotobuf-dev protobuf-compiler \
    protobuf-compiler-grpc prometheus-cpp-dev libcivetweb-dev libcurl4-openssl-dev zlib1g-dev libssl-dev \
    libcli11-dev libspdlog-dev nlohmann-json3-dev libgtest-dev libgmock-dev libgoogle-perftools-dev \
    libdlpack-dev libzip-dev python3-dev openssl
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

# need_conda NAME PACKAGE... installs from conda-forge into $tools/NAME. Fails without micromamba.
need_conda() {
  local prefix=$tools/$1
  shift
  [[ $(cat "$prefix/installed.txt" 2>/dev/null) != "$*" ]] || return 0
  if ! command -v micromamba >/dev/null; then
    echo "micromamba is not on PATH, so whatever needs these is skipped: $*" >&2
    return 1
  fi
  echo "Installing from conda-forge into $prefix: $*" >&2
  rm -rf "$prefix"
  micromamba create -q -y -p "$prefix" -c conda-forge "$@" >&2 || exit
  echo "$*" >"$prefix/installed.txt"
}

# perf_analyzer's wheel needs glibc 2.38. Where the system's is older, conda-forge's runs it.
need_perf_analyzer() {
  local folder=$tools/perf_analyzer program loader=()
  program=$folder/perf_analyzer/bin/perf_analyzer
  [[ $(uname -m) == x86_64 ]] || return 0
  [[ -f $program ]] || python -m pip install -q --target "$folder" --no-deps --only-binary :all: \
    --platform manylinux_2_38_x86_64 perf-analyzer==2.60.0
  chmod +x "$program"
  if ldd "$program" 2>&1 | grep -q 'not found'; then
    need_conda glibc sysroot_linux-64=2.39 libstdcxx openssl libzlib || return 0
    local libraries=$tools/glibc/x86_64-conda-linux-gnu/sysroot/lib64
    loader=("$libraries/ld-linux-x86-64.so.2" --library-path "$libraries:$tools/glibc/lib")
  fi
  mkdir -p "$folder/wrapper"
  printf '#!/usr/bin/env bash\nexec %s"$@"\n' "$(printf '%q ' "${loader[@]}" "$program")" >"$folder/wrapper/perf_analyzer"
  chmod +x "$folder/wrapper/perf_analyzer"
  PATH=$folder/wrapper:$PATH
}

need_cluster_tools() {
  need_conda cluster grpcurl k6 etcd kubernetes-server kubernetes-client kubernetes-helm docker-compose
}

need_interop_tools() {
  need_packages curl git haproxy nginx prometheus nghttp2-client dpkg-dev file systemd golang-go golang-google-grpc-dev \
    golang-google-protobuf-dev golang-github-golang-protobuf-1-5-dev \
    protoc-gen-go protoc-gen-go-grpc ruby ruby-grpc ruby-grpc-tools
  need_cluster_tools || true
  PATH=$PATH:$tools/cluster/bin
  need_python tests/interop/peers.txt
  python -m pip install -q --force-reinstall --no-deps ./client/python
  need_perf_analyzer
}
