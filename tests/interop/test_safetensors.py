"""normctl's safetensors files, against those that the safetensors package writes and reads."""

import json
import struct

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save, save_file
from torch.nn import functional

GROUP = ["--kind", "group", "--groups", "2"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_one_file_holds_a_calls_inputs_and_another_its_outputs(normctl, server, dtype):
    x, dy = torch.randn(2, 3, 4, 5).to(dtype)
    inputs = {"x": x, "scale": torch.randn(4), "bias": torch.randn(4).half()}
    norm = {"kind": "NORM_KIND_GROUP", "groups": 2}
    save_file(inputs | {"dy": dy.clone()}, "in.safetensors", {"format": "pt"})
    note = normctl("forward", "in.safetensors", *GROUP, "-o", "out.safetensors")
    assert "does not use the file's dy" in note
    expected = server.call("Forward", norm=norm, **inputs)
    del expected["timing"]
    torch.testing.assert_close(load_file("out.safetensors"), expected, rtol=0, atol=0)

    saved = ["--saved-mean", "out.safetensors", "--saved-inv-variance", "out.safetensors"]
    normctl(
        "backward",
        "in.safetensors",
        *GROUP,
        *saved,
        "-o",
        "dx.safetensors",
        "--out-dbias",
        "dbias.npy",
    )
    del expected["y"]
    expected = server.call("Backward", norm=norm, dy=dy, **inputs, **expected)
    written = load_file("dx.safetensors") | {"dbias": torch.from_numpy(np.load("dbias.npy"))}
    del expected["timing"]
    torch.testing.assert_close(written, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64],
)
def test_integers_under_any_name_and_from_a_pipe(normctl, dtype):
    x = torch.tensor([[0, 1, 100, 7 if dtype in (torch.uint8, torch.uint16) else -7]]).to(dtype)
    normctl("forward", "-", "--kind", "layer", "-o", "y.npy", input=save({"pixels": x}))
    np.testing.assert_allclose(np.load("y.npy"), functional.layer_norm(x.double(), [4]), atol=1e-6)


def test_tensors_are_picked_from_a_checkpoint_by_name(normctl):
    x, weight = torch.randn(4, 3, 2).permute(2, 0, 1), torch.randn(4)
    np.save("x.npy", np.asfortranarray(x.numpy()))
    model = {"bloc.é:weight": weight, "other": torch.zeros(3, dtype=torch.float8_e4m3fn)}
    save_file(model | {"steps": torch.tensor(3), "none": torch.zeros(0, 2)}, "Model.SAFETENSORS")
    normctl(
        "forward",
        "x.npy",
        *GROUP,
        "--scale",
        "Model.SAFETENSORS:bloc.é:weight",
        "-o",
        "y.safetensors",
    )
    torch.testing.assert_close(load_file("y.safetensors")["y"], functional.group_norm(x, 2, weight))
    for path, text in {
        "Model.SAFETENSORS": "it has no tensor 'scale'; it has 'bloc.é:weight', 'none', 'other'",
        "Model.SAFETENSORS:other": "the type of 'other' is 'F8_E4M3'; expected",
    }.items():
        assert text in normctl("forward", "x.npy", *GROUP, "--scale", path, fails=True)


def test_what_could_be_misread_is_refused(normctl):
    save_file({"x": torch.randn(1, 4, 2), "weight": torch.randn(4)}, "in.safetensors")
    assert "'weight' is not the name of an input" in normctl(
        "forward", "in.safetensors", *GROUP, fails=True
    )
    normctl("forward", "in.safetensors:x", *GROUP, "--scale", "in.safetensors:weight")
    assert "--dy is required" in normctl("backward", "in.safetensors:x", *GROUP, fails=True)
    twice = ["-o", "y.npy", "--out-saved-mean", "y.npy"]
    assert "a .npy file holds one" in normctl(
        "forward", "in.safetensors:x", *GROUP, *twice, fails=True
    )


def by_hand(data=bytes(8), **changes):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = json.dumps({"x": entry | changes.pop("x", {}), **changes}).encode()
    return struct.pack("<Q", len(header)) + header + data


@pytest.mark.parametrize(
    ("contents", "text"),
    [
        (b"", "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (by_hand()[:20], "ends inside its header"),
        (by_hand()[:-1], "it is cut short: 'x' ends at byte 8"),
        (by_hand() + b"\n", "leave bytes unused at byte 8"),
        (by_hand().replace(b":", b";"), "not valid JSON"),
        (struct.pack("<Q", 1 << 63) + b"{}", "expected at most 100000000"),
        (by_hand(x={"shape": [3]}), "it has 8 bytes of data; shape [3] needs 12"),
        (by_hand(x={"shape": [-2]}), "lacks a valid dtype, shape or data_offsets for 'x'"),
        (by_hand(x={"shape": [1 << 40, 1 << 40]}), "at most 2^48"),
        (by_hand(x={"data_offsets": [8, 0]}), "lacks a valid"),
        (by_hand(dy={"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}), "overlap at byte 4"),
        (by_hand(**{"\033[31m": 1}), r"'\x1b[31m'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_with_its_fault(normctl, tmp_path, contents, text):
    (tmp_path / "x.safetensors").write_bytes(contents)
    assert text in normctl("forward", "x.safetensors", "--kind", "layer", fails=True)
