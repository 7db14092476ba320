"""normd.Local, on the arrays of several libraries."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import normd
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import output_of
from numpy.testing import assert_allclose, assert_array_equal

local = normd.Local()
GROUP = normd.Norm("group", groups=2, activation="silu")


def sample(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_both_passes_give_what_a_server_gives(server, dtype, axes):
    x = sample(4, 4, 4, dtype=dtype).transpose(axes)[:, :, ::-1]
    options = {"scale": sample(4), "bias": sample(4), "residual": x + x}
    with normd.Client(server.address) as client:
        for method, tensors in (("forward", (x,)), ("backward", (x, x))):
            ours, theirs = (
                getattr(one, method)(GROUP, *tensors, **options) for one in (local, client)
            )
            assert ours.arrays.keys() == theirs.arrays.keys()
            for name, array in ours.arrays.items():
                assert array.dtype == theirs.arrays[name].dtype
                assert_allclose(array.astype(float), theirs.arrays[name].astype(float), 1e-2, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_running_statistics_of_any_type_are_updated_in_place(device, dtype, name):
    x = torch.randn(6, 8, 30, 30, device=device) + 3
    pairs = torch.rand(8, 2, device=device).to(dtype)
    mean, variance = (one.float().clone() for one in pairs.T)
    y = getattr(local, name)(x, *pairs.T, None, None, True)
    torch.testing.assert_close(y, getattr(F, name)(x, mean, variance, None, None, True))
    torch.testing.assert_close(pairs.T, torch.stack([mean, variance]).to(dtype), rtol=1e-2, atol=0)


def test_out_may_be_any_view_and_even_the_input():
    x = sample(4, 6)
    expected = local.layer_norm(x, 6)
    wide = np.full((4, 12), 7, np.float32)
    for out in (wide[:, ::2], np.empty((6, 4), np.float32).T, np.empty_like(x)[::-1], x):
        assert local.layer_norm(x, 6, out=out) is out
        assert_allclose(out, expected, 1e-6)
    assert (wide[:, 1::2] == 7).all()


def test_shards_merge_to_the_whole_batch():
    x, norm = sample(7, 3, 5) * 3 + 100, normd.Norm("batch")
    moments = [local.moments(norm, part) for part in (x[:0], x[:2], x[2:])]
    assert_allclose(
        local.forward(norm, x[:2], moments=moments).y, local.forward(norm, x).y[:2], 0, 1e-4
    )


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_an_object_with_only_dlpack(device):
    x = torch.randn(5, 8, device=device)
    torch.cuda.synchronize() if x.is_cuda else None
    y = torch.from_dlpack(local.rms_norm(OnlyDlpack(x), 8))
    torch.testing.assert_close(y, F.rms_norm(x, [8]))


@pytest.mark.usefixtures("_gpu")
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_call_goes_onto_the_current_stream_and_does_not_wait(library):
    cupy = pytest.importorskip("cupy")
    x, stream = torch.zeros(64, 4096, device="cuda"), torch.cuda.Stream()
    data = torch.randn_like(x)
    given = cupy.from_dlpack(x) if library == "cupy" else x
    with torch.cuda.stream(stream), cupy.cuda.ExternalStream(stream.cuda_stream):
        local.layer_norm(given, 4096)
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        x.copy_(data)
        y = local.layer_norm(given, 4096)
        assert not stream.query()
    stream.synchronize()
    assert type(y) is type(given)
    torch.testing.assert_close(torch.from_dlpack(y), F.layer_norm(data, [4096]))


@pytest.mark.usefixtures("_gpu")
def test_jax_gets_its_own_arrays_back(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    y = local.layer_norm(jax.numpy.asarray(sample(5, 8)), 8)
    assert isinstance(y, jax.Array)
    assert_allclose(np.asarray(y), local.layer_norm(sample(5, 8), 8), 0, 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: local.group_norm(sample(2, 4), 3), normd.InvalidArgumentError, "norm.groups is 3"),
        (
            lambda: local.forward(normd.Norm("none"), sample(2, 4)),
            ValueError,
            "norm.kind is 'none'",
        ),
        (lambda: local.forward(GROUP, sample(2, 4), keep=["y"]), TypeError, "needs a server"),
        (lambda: local.forward(GROUP, sample(2, 4), gamma=sample(4)), ValueError, "'gamma'"),
        (lambda: local.layer_norm(sample(4, dtype=complex), 4), TypeError, "x is complex128"),
        (lambda: local.layer_norm(sample(4), 4, out=sample(5)), ValueError, "out for y is"),
        (lambda: local.layer_norm(torch.ones(4).requires_grad_(), 4), ValueError, "normd.torch"),
    ],
)
def test_bad_input_names_its_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_threads_share_one_client_and_get_the_same_bits():
    x = sample(8, 16, 64, 64)
    expected = normd.Local(threads=1).group_norm(x, 4)
    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(normd.Local(threads=3).group_norm, [x] * 32, [4] * 32):
            assert_array_equal(y, expected)


FORK = """
import os, normd, numpy
x = numpy.random.rand(64, 8192)
y = normd.Local(threads=4).layer_norm(x, 8192)
if os.fork() == 0:
    os._exit(0 if (normd.layer_norm(x, 8192) == y).all() else 1)
print(type(normd.default_client()).__name__, os.wait()[1])
"""


def test_the_default_client_can_be_local_and_works_after_a_fork():
    printed = output_of(sys.executable, "-c", FORK, env=os.environ | {"NORMD_SERVER": "local"})
    assert printed == "Local 0\n"
