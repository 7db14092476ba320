"""normctl loses no file, reads no more than it needs, and ignores no flag."""

import io
import json
import os
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from conftest import BUILD, ROOT, free_port, output_of
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save, save_file

X = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)
SCALE = np.arange(8, dtype=np.float32)
LAYER = ["forward", "x.npy", "--kind", "layer"]


@pytest.fixture
def y(normctl):
    """The output for X and SCALE, which are saved too."""
    np.save("x.npy", X)
    np.save("scale.npy", SCALE)
    normctl(*LAYER, "--scale", "scale.npy", "-o", "expected.npy")
    return np.load("expected.npy")


def all_files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--scale model.safetensors:ln.weight -o model.safetensors", "would erase its tensor"),
        ("--scale model.safetensors:ln.weight -o link.safetensors", "would erase its tensor"),
        ("--scale scale.npy -o ./scale.npy", "would erase the call's scale"),
        ("--out-saved-mean x.npy", "would erase the call's x"),
        ("--token-file token -o token", "would erase an input"),
        ("-o y.npy --out-saved-mean ./y.npy", "2 outputs have this path"),
        ("-o expected.npy --out-saved-mean missing/mean.npy", "No such file"),
        ("--bias scale.safetensors", "no tensor 'bias'"),
        ("--bias weight.npz", "no tensor 'bias'"),
        *((f"-o y.{ending}", "ends in .npy or") for ending in ("hdf5", "pkl", "onnx", "npz")),
        ("--no-such-flag", "--no-such-flag"),
    ],
)
def test_a_refusal_changes_no_file(normctl, y, flags, cause):
    save_file({"ln.weight": SCALE, "ln.bias": SCALE}, "model.safetensors")
    save_file({"scale": SCALE}, "scale.safetensors")
    np.savez("weight.npz", **{"ln.weight": SCALE})
    os.symlink("model.safetensors", "link.safetensors")
    Path("token").write_text("a-token-that-is-unused")
    before = all_files()
    assert cause in normctl(*LAYER, *flags.split(), fails=True)
    assert all_files() == before


def test_an_output_keeps_the_files_mode_and_follows_links(normctl, y):
    Path("private").write_text("old")
    os.chmod("private", 0o600)
    for link, target in (("one.npy", "private"), ("two.npy", "new"), ("three.npy", "x.npy")):
        os.symlink(target, link)
        normctl(*LAYER, "--scale", "scale.npy", "-o", link)
        assert os.readlink(link) == target
        assert_array_equal(np.load(target), y)
    assert os.stat("private").st_mode & 0o777 == 0o600


PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def test_a_small_tensor_of_a_large_file_takes_little_memory(server, y):
    entries = {"large": (1 << 29, 0), "scale": (8, 1 << 31)}
    header = json.dumps(
        {
            name: {"dtype": "F32", "shape": [n], "data_offsets": [at, at + 4 * n]}
            for name, (n, at) in entries.items()
        }
    ).encode()
    with open("large.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.seek(1 << 31, os.SEEK_CUR)
        file.write(SCALE.tobytes())
    flags = ["--scale", "large.safetensors", "-o", "y.npy", "--server", server.address]
    assert (
        int(output_of(sys.executable, "-c", PEAK, BUILD / "bin/normctl", *LAYER, *flags)) < 64 << 10
    )
    assert_array_equal(np.load("y.npy"), y)


def test_a_safetensors_header_may_start_with_white_space(normctl, y):
    file = save({"scale": SCALE})
    padded = struct.pack("<Q", struct.unpack_from("<Q", file)[0] + 8) + b" \n\t\r    " + file[8:]
    Path("padded.safetensors").write_bytes(padded)
    assert_array_equal(load_file("padded.safetensors")["scale"], SCALE)
    normctl(*LAYER, "--scale", "-", "-o", "y.npy", input=padded)
    assert_array_equal(np.load("y.npy"), y)


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_an_npz_file_is_read_as_a_safetensors_file_is(normctl, y, savez):
    savez("call.npz", x=X.astype(">f4"), scale=SCALE.astype(np.int16))
    savez("one.npz", SCALE)
    savez("model.npz", **{"ln/weight": SCALE, "names": np.array(["a"])})
    for flags in ("call.npz", "call.npz:x --scale one.npz", "x.npy --scale model.npz:ln/weight"):
        normctl("forward", *flags.split(), "--kind", "layer", "-o", "y.npy")
        assert_array_equal(np.load("y.npy"), y)


def test_a_faulty_npz_file_gets_an_error_that_names_the_cause(normctl, y):
    def written(savez, **arrays):
        savez(file := io.BytesIO(), **arrays)
        return file.getvalue()

    whole, packed = (
        written(np.savez, scale=SCALE),
        bytearray(written(np.savez_compressed, scale=SCALE)),
    )
    struct.pack_into("<I", packed, packed.rindex(b"PK\1\2") + 24, 3 << 30)
    with zipfile.ZipFile(other := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", "")
    for data, cause in [
        (whole[:-30], "damaged or cut short"),
        (whole.replace(SCALE.tobytes(), (SCALE + 1).tobytes()), "CRC"),
        (written(np.savez), "it has none"),
        (written(np.savez, scale=np.array([{}])), "its type is"),
        (bytes(packed), "may inflate to 2147483648"),
        (other.getvalue(), "expected only .npy files"),
    ]:
        assert cause in normctl(*LAYER, "--scale", "-", input=data, fails=True)


def test_a_leading_zero_does_not_make_a_number_octal(normctl):
    normctl("forward", "--sample", "2x010x011", "--kind", "group", "--groups", "010", "-o", "y.npy")
    assert np.load("y.npy").shape == (2, 10, 11)


@pytest.mark.parametrize(
    "flag", ["--dtype=float16", "--kind=layer", "--scale=s.npy", "--epsilon=1"]
)
def test_a_workload_takes_no_flag_that_describes_a_call(normctl, flag):
    workload = ["--workload", ROOT / "bench/service/small.json"]
    assert f"--workload excludes {flag.split('=')[0]}" in normctl(
        "bench", *workload, flag, fails=True
    )


def test_a_load_test_counts_its_retries(server):
    servers = f"{server.address},127.0.0.1:{free_port()},127.0.0.1:{free_port()}"
    work = ["--sample", "2x8", "--kind", "layer", "--seconds", 0.2, "--warmup", 0, "--json"]
    for address, retried in ((server.address, False), (servers, True)):
        report = json.loads(output_of(BUILD / "bin/normctl", "bench", *work, "--server", address))
        assert (report["calls"] > 0, report["retries"] > 0) == (True, retried)
