"""Machines whose CUDA compiler is missing, or whose driver is too old."""

import os
import shlex
import subprocess

import pytest
from conftest import BUILD, ROOT, output_of, start_server

CACHE = (BUILD / "CMakeCache.txt").read_text() if (BUILD / "CMakeCache.txt").exists() else ""


@pytest.mark.skipif("NORMD_CUDA:BOOL=ON" not in CACHE, reason="the build has no CUDA")
def test_an_old_driver_gives_a_warning_with_both_versions(tmp_path, monkeypatch):
    source = "int cuDriverGetVersion(int* version) { *version = 11040; return 0; }"
    output_of("cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1", input=source)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    with start_server("--device", "auto") as server:
        (line,) = (line for line in server.log().splitlines() if "using cpu" in line)
    assert "[warning]" in line
    assert "the NVIDIA driver supports CUDA 11.4, and this build uses CUDA 1" in line


def test_a_kernel_builds_for_turing_with_a_compiler_that_the_build_fetches(tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private, "mount", "-t", "tmpfs", "none", tmp_path]).returncode != 0:
        pytest.skip("this user cannot make a mount namespace")
    # Turing has the tightest limits, and the usual build is for another GPU.
    flags = "-DNORMD_FETCH_NVCC=ON -DNORMD_SERVICE=OFF -DNORMD_TESTS=OFF -DNORMD_CUDA_ARCHS=75-real"
    flags += " -DNORMD_FEW_KERNELS=ON"
    script = f"""
        [ ! -d /usr/local/cuda ] || mount -t tmpfs none /usr/local/cuda
        cmake -S {shlex.quote(str(ROOT))} -B . -G Ninja {flags} 2>&1
        cmake --build . --target kernels/CMakeFiles/normd_kernels.dir/cuda/tile/forward.cu.o
    """
    path = [one for one in os.get_exec_path() if not os.path.exists(f"{one}/nvcc")]
    variables = {name: value for name, value in os.environ.items() if "CUDA" not in name}
    printed = output_of(
        *private,
        "sh",
        "-ec",
        script,
        cwd=tmp_path,
        env=variables | {"PATH": os.pathsep.join(path)},
        timeout=1800,
    )
    assert "is being installed from PyPI" in printed
    assert "Building CUDA object" in printed
    assert "sm_75" in (tmp_path / "build.ninja").read_text()
    assert "/usr/local/cuda" not in (tmp_path / "build.ninja").read_text()
