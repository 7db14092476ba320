# shellcheck shell=bash disable=SC2154  # ./run sets the variables.
# Sourced by ./run: the commands that build what is published.

package() {
  configure
  make_targets normd normctl normd_c
  need_packages dpkg-dev file
  cpack --config "$build/CPackConfig.cmake" -B "$build/package"
}

wheel() {
  need_packages g++ cmake ninja-build libabsl-dev libdlpack-dev python3-dev patchelf
  need_python scripts/packaging.txt
  [[ ! -x /usr/local/cuda/bin/nvcc ]] || PATH=$PATH:/usr/local/cuda/bin
  # Code from CUDA 12 also runs under drivers that are too old for 13.
  if [[ -z ${CUDACXX:-} ]] && need_conda cuda12 cuda-version=12.8 cuda-nvcc-impl=12.8 cuda-cudart-static=12.8; then
    export CUDACXX=$tools/cuda12/bin/nvcc
  fi
  rm -f "$build"/{dist,wheel}/*.whl
  python -m build --wheel --outdir "$build/dist" client/python
  python -m build --wheel --outdir "$build/wheel" -Cbuild-dir="$build/wheel" kernels/python
  auditwheel repair --wheel-dir "$build/dist" "$build"/wheel/*.whl
}

image() {
  need_packages buildah debootstrap
  tests/deploy/image_test.sh "$@"
}

cluster() {
  need_packages qemu-system-x86 debootstrap e2fsprogs
  need_cluster_tools
  need_conda dns coredns
  rm -f "$build"/{dist,package}/normd_*.deb "$build"/dist/normd-*.tgz
  package
  image "$@"
  cp "$build"/package/normd_*.deb "$build/dist"
  "$tools/cluster/bin/helm" package deploy/helm/normd -d "$build/dist"
  tests/cluster/boot.sh "$build/dist" "$tools"
}

dist() {
  # The wheel's compiler and Python must not become those of the other builds.
  (wheel)
  python3 -m venv --clear "$build/trial"
  "$build/trial/bin/pip" install -q "$build"/dist/*.whl
  (cd / && NORMD_SERVER=local "$build/trial/bin/python" -I -c \
    'import normd, numpy; assert normd.layer_norm(numpy.array([1.0, 5.0]), 2, eps=12).tolist() == [-0.5, 0.5]')
  cluster "$@"
  ls "$build/dist"
}
