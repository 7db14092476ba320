"""Client and Local take the same arrays, and write to the same ones."""

import asyncio
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import normd
import numpy as np
import pytest
import torch
from conftest import output_of, start_server
from normd import _exchange
from normd._arrays import on_host
from numpy.testing import assert_allclose, assert_array_equal
from random_calls import RUNNING, SHARDS, draw

X = np.random.default_rng(0).normal(3, 2, (6, 4, 5)).astype(np.float32)


@pytest.fixture(scope="module")
def cpu_server():
    with start_server("--device", "cpu") as started:
        yield started


@pytest.fixture(params=["unary", "chunks", "local"])
def client(request, cpu_server):
    opened = normd.Local() if request.param == "local" else normd.Client(cpu_server.address)
    with opened, mock.patch.object(_exchange, "_is_large", return_value=request.param == "chunks"):
        yield opened


class Subclass(np.ndarray):
    pass


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDlpack(OnlyDlpack):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


def filled(target, array):
    target[...] = array
    return target


def mapped(array):
    with tempfile.TemporaryFile() as file:
        return filled(np.memmap(file, array.dtype, "w+", shape=array.shape), array)


def swapped(array):
    return array if array.dtype.name == "bfloat16" else array.astype(array.dtype.newbyteorder())


def tensor(array):
    return torch.from_numpy(array.copy().view(np.uint8)).view(getattr(torch, array.dtype.name))


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def on_jax(array):
    # Without x64, JAX would round 64-bit values.
    return array if array.itemsize == 8 else jax.device_put(array, jax.devices("cpu")[0])


def through_dlpack(wrapper, prepare=np.copy):
    return lambda a: wrapper(tensor(a) if a.dtype.name == "bfloat16" else prepare(a))


WRITABLE = {
    "subclass": lambda a: a.copy().view(Subclass),
    "masked": lambda a: np.ma.array(a, copy=True),
    "other byte order": lambda a: swapped(a.copy()),
    "reversed": lambda a: a[::-1].copy()[::-1],
    "reversed memmap": lambda a: mapped(a[::-1])[::-1],
    "memmap of other byte order": lambda a: mapped(swapped(a)),
    "gaps": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "unaligned": lambda a: filled(
        np.empty(a.nbytes + 1, np.uint8)[1:].view(a.dtype).reshape(a.shape), a
    ),
    "torch": tensor,
    "torch, negated": lambda a: torch._neg_view(-tensor(a)),
    "DLPack from NumPy": through_dlpack(OnlyDlpack),
    "DLPack from NumPy, reversed": through_dlpack(OnlyDlpack, lambda a: a[::-1].copy()[::-1]),
    "DLPack from torch": lambda a: OnlyDlpack(tensor(a)),
}
READ_ONLY = {
    "read-only": read_only,
    "read-only DLPack": lambda a: (
        read_only(a) if a.dtype.name == "bfloat16" else OnlyDlpack(read_only(a))
    ),
    "DLPack before version 1": through_dlpack(OldDlpack),
    "JAX": lambda a: read_only(a) if a.itemsize == 8 else on_jax(a),
}


def contents(arrays):
    found = {name: on_host(one, name) for name, one in arrays.items()}
    return {name: (one.shape, one.astype(np.float64).tobytes()) for name, one in found.items()}


@pytest.mark.parametrize("form", WRITABLE | READ_ONLY)
def test_each_kind_of_array_gives_the_same_bytes(form, client):
    make = (WRITABLE | READ_ONLY)[form]
    for call in (draw(seed) for seed in range(24) if seed % 6 != 5):
        expected = call.run(normd.Local()).arrays
        inputs = {
            name: list(map(make, one)) if name in SHARDS else make(one)
            for name, one in call.inputs.items()
        }
        assert contents(call.run(client, inputs).arrays) == contents(expected)
        if not call.outputs:
            continue
        out = {name: make(np.zeros_like(one)) for name, one in expected.items()}
        if form in WRITABLE:
            call.run(client, out=out)
            assert contents(out) == contents(expected)
        else:
            with pytest.raises(ValueError, match="read-only"):
                call.run(client, out=out)


@pytest.mark.parametrize("form", WRITABLE | READ_ONLY)
def test_a_running_pair_is_updated_in_place_or_refused(form, client):
    expected = [np.zeros(4, np.float32), np.ones(4, np.float32)]
    pair = dict(zip(RUNNING, map((WRITABLE | READ_ONLY)[form], expected), strict=True))
    if form in WRITABLE:
        client.batch_norm(X, *pair.values(), training=True)
        normd.Local().batch_norm(X, *expected, training=True)
        assert expected[0].all()
    else:
        with pytest.raises(ValueError, match="read-only.*forward"):
            client.batch_norm(X, *pair.values(), training=True)
    assert contents(pair) == contents(dict(zip(RUNNING, expected, strict=True)))


def test_autograd_notices_a_write_to_a_tensor_that_it_saved(client):
    weight, out = torch.ones(X.shape, requires_grad=True), torch.ones(X.shape)
    loss = (weight * out).sum()
    client.layer_norm(X, 5, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_zeros_that_have_no_memory(client):
    zeros = torch._efficientzerotensor(X.shape)
    y = client.forward(normd.Norm("layer"), X, residual=zeros).y
    assert_allclose(y, client.layer_norm(X, 5), atol=1e-6)
    with pytest.raises(ValueError, match="read-only"):
        client.layer_norm(X, 5, out=zeros)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (lambda y: {"saved_mean": np.zeros(7, np.float32)}, "out for saved_mean"),
        (lambda y: {"saved_mean": np.zeros((6, 4, 1), np.int32)}, "expected floats"),
        (lambda y: {"saved_mean": y[:, :, :1]}, "share their memory"),
        (lambda y: {"saved_mean": torch.zeros(1).expand(6, 4, 1)}, "share their memory"),
        (lambda y: {"saved_mean": torch.zeros(6, 4, 1).requires_grad_()}, "requires a gradient"),
        (lambda y: {"sum": np.zeros_like(X)}, "this call gives only"),
    ],
)
def test_a_refusal_leaves_every_array_as_it_was(client, more, cause):
    y = np.zeros_like(X)
    with pytest.raises((ValueError, TypeError), match=cause):
        client.forward(normd.Norm("layer"), X, out={"y": y} | more(y))
    assert not y.any()


def test_jax_takes_its_shards_back_and_has_int32_lengths(client):
    x, lengths, norm = (
        on_jax(X),
        on_jax(np.array([5, 4, 3, 2, 1, 0], np.int32)),
        normd.Norm("batch"),
    )
    moments = [client.moments(norm, x, lengths=lengths)]
    y = client.forward(norm, x, moments=moments, lengths=lengths).y
    assert_allclose(y, client.forward(norm, X, lengths=np.asarray(lengths)).y, atol=1e-5)


def after_updates(count):
    pair = np.zeros(4, np.float32), np.ones(4, np.float32)
    for _ in range(count):
        normd.Local().batch_norm(X, *pair, training=True, momentum=1e-3)
    return pair


def test_threads_lose_no_update_of_one_running_pair(client):
    pair = after_updates(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: client.batch_norm(X, *pair, None, None, True, 1e-3), range(400)))
    assert_array_equal(pair, after_updates(400))


def test_calls_that_are_in_flight_together_lose_no_update(cpu_server):
    pair = after_updates(0)
    with normd.Client(cpu_server.address) as client, client.stream() as stream:
        for _ in range(20):
            stream.batch_norm(X, *pair, training=True, momentum=1e-3)

    async def gather():
        async with normd.AsyncClient(cpu_server.address) as client, client.stream() as stream:
            calls = [
                one.batch_norm(X, *pair, None, None, True, 1e-3) for one in [client, stream] * 20
            ]
            await asyncio.gather(*calls)

    asyncio.run(gather())
    assert_array_equal(pair, after_updates(60))


INTERRUPT = """
import normd, numpy, signal
x, norm = numpy.ones((4096, 8192), numpy.float64), normd.Norm("layer", activation="gelu")
x[:, ::2] = 0
out = {"y": numpy.zeros_like(x)}
normd.Local().forward(norm, x[:1])
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.02)
try:
    normd.Local(threads=1).forward(norm, x, out=out)
except KeyboardInterrupt:
    print("finished:", out["y"][-1].any())
"""


def test_ctrl_c_stops_a_long_call_in_this_process():
    assert output_of(sys.executable, "-c", INTERRUPT) == "finished: False\n"


@pytest.mark.usefixtures("_gpu")
@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_a_temporary_array_of_another_library_lasts_until_the_kernel_has_run(library):
    other, local = pytest.importorskip(library), normd.Local()
    x, stream = torch.randn(64, 4096, device="cuda"), torch.cuda.Stream()
    expected = 2 * torch.nn.functional.layer_norm(x, [4096])
    for _ in range(2):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(500_000_000)
            y = local.layer_norm(x, 4096, other.full(4096, 2, np.float32))
            others = [other.full(4096, 7, np.float32) for _ in range(8)]
        stream.synchronize()
        torch.testing.assert_close(y, expected)
        del others


@pytest.mark.usefixtures("_gpu")
@pytest.mark.parametrize("library", ["torch", "cupy", "jax.numpy"])
def test_each_librarys_gpu_arrays_take_shards_lengths_and_running_statistics(library):
    module, local, norm = pytest.importorskip(library), normd.Local(), normd.Norm("batch")
    put = (lambda a: torch.tensor(a).cuda()) if library == "torch" else module.asarray

    def get(array):
        return torch.from_dlpack(array).cpu().numpy()

    lengths = np.array([5, 4, 3, 2, 1, 0], np.int32)
    for given in (lengths, put(lengths)):
        moments = [local.moments(norm, put(X), lengths=given)]
        y = local.forward(norm, put(X), moments=moments, lengths=given).y
        assert_allclose(get(y), local.forward(norm, X, lengths=lengths).y, atol=1e-5)
    pair = [put(one) for one in after_updates(0)]
    if library == "jax.numpy":
        with pytest.raises(ValueError, match="read-only"):
            local.batch_norm(put(X), *pair, training=True)
    else:
        x = put(X)
        assert local.batch_norm(x, *pair, training=True, momentum=1e-3, out=x) is x
        assert_allclose([get(one) for one in pair], after_updates(1), rtol=1e-5)
        assert_allclose(get(x), local.forward(norm, X).y, atol=1e-5)


@pytest.mark.usefixtures("_gpu")
def test_an_exported_gpu_array_is_copied_only_on_request():
    y = normd.Local().layer_norm(OnlyDlpack(torch.tensor(X).cuda()), 5)
    shared, copy = (
        torch.from_dlpack(y.__dlpack__(max_version=(1, 0), copy=one)) for one in (None, True)
    )
    assert shared.data_ptr() == torch.from_dlpack(y.__dlpack__()).data_ptr() != copy.data_ptr()
    assert torch.equal(shared, copy)
    assert_array_equal(np.from_dlpack(y, device="cpu"), copy.cpu())
