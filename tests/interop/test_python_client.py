"""The normd package, against PyTorch's functions of the same names."""

import asyncio
import importlib.metadata
import inspect
import os

import ml_dtypes
import normd
import numpy as np
import pytest
import torch
from conftest import eventually, free_port, start_server
from torch.nn import functional

RANDOM = np.random.default_rng(0)


def noise(*shape, dtype=np.float32):
    return RANDOM.normal(1, 2, shape).astype(dtype)


def by_torch(name, *args, **kwargs):
    def convert(value):
        return torch.from_numpy(value) if isinstance(value, np.ndarray) else value

    return getattr(functional, name)(
        *map(convert, args), **{k: convert(v) for k, v in kwargs.items()}
    ).numpy()


def close(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.fixture
def client(server):
    with normd.Client(server.address) as opened:
        yield opened


@pytest.mark.parametrize(
    "name", ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]
)
def test_names_and_defaults_are_pytorchs(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.default) for p in found if p.kind != p.KEYWORD_ONLY]

    assert parameters(normd) == parameters(functional)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_each_norm_matches(client, dtype):
    tolerance = {np.float16: 1e-2, np.float32: 2e-5, np.float64: 1e-11}[dtype]
    x, weight, bias = (noise(*shape, dtype=dtype) for shape in [(3, 6, 6), [6], [6]])
    for name, args in {
        "batch_norm": (x, None, None, weight, bias, True),
        "instance_norm": (x, None, None, weight, bias),
        "group_norm": (x, 2, weight, bias),
        "layer_norm": (x, [6], weight, bias, 0.1),
        # Small enough for the default epsilon to matter.
        "rms_norm": (x * dtype(3e-4), (6, 6)),
    }.items():
        y = getattr(client, name)(*args)
        assert y.dtype == dtype
        close(y, by_torch(name, *args), tolerance)


@pytest.mark.parametrize(
    ("name", "flag"), [("batch_norm", "training"), ("instance_norm", "use_input_stats")]
)
def test_running_statistics_update_in_place_or_on_the_server(client, name, flag):
    x, theirs = noise(3, 4, 5), [noise(4), noise(4) ** 2]
    ours = [array.copy() for array in theirs]
    with client.upload(ours[0]) as mean, client.upload(ours[1]) as variance:
        for training in (True, True, False):
            expected = by_torch(name, x, *theirs, **{flag: training})
            close(getattr(client, name)(x, *ours, **{flag: training}), expected)
            close(getattr(client, name)(x, mean, variance, **{flag: training}), expected)
        close(ours, theirs)
        np.testing.assert_array_equal([client.download(mean), client.download(variance)], ours)
    with pytest.raises(normd.NotFoundError):
        client.download(mean)


def test_arrays_as_people_hold_them(client):
    x = noise(4, 6, 5)
    for array in (
        x.transpose(0, 2, 1),
        x[::-1],
        x[:, ::2],
        np.asfortranarray(x),
        x.astype(">f4"),
        np.broadcast_to(x[0], x.shape),
        x[:0],
    ):
        expected = by_torch("layer_norm", np.array(array, np.float32, order="C"), array.shape[-1:])
        close(client.layer_norm(array, array.shape[-1]), expected)
        with client.upload(array) as held:
            np.testing.assert_array_equal(client.download(held), array)
    close(client.layer_norm([1.0, 5.0], 2, eps=0), [-1, 1])
    y = client.group_norm(x.astype(ml_dtypes.bfloat16), 2)
    assert (y.dtype, y.flags.writeable) == (ml_dtypes.bfloat16, True)
    close(y.astype(np.float32), by_torch("group_norm", x, 2), 3e-2)
    norm = normd.Norm("layer", epsilon=0, output_quant_scale=0.01)
    assert client.forward(norm, np.int8([2, 10]), quant_scale=0.5).y.tolist() == [-100, 100]


def test_a_repeated_call_takes_its_own_values(client):
    rng = np.random.default_rng(0)
    local = normd.Local()
    for _ in range(200):
        dtype = rng.choice(["float32", "float16", "float64"])
        x = rng.normal(size=rng.permutation([2, 4, 4])).astype(dtype)
        x = x.swapaxes(0, 2) if rng.integers(4) == 0 else x
        norm = normd.Norm("instance", epsilon=rng.choice([1e-5, 1.0]))
        arguments = {
            name: rng.normal(size=x.shape[1]).astype(dtype)
            for name in rng.permutation(["scale", "bias"])[: rng.integers(3)].tolist()
        }
        if rng.integers(4) == 0:
            arguments["lengths"] = rng.integers(1, x.shape[2] + 1, len(x), np.int8)
        arguments["outputs"] = ["y", "saved_mean"][: rng.integers(1, 3)]
        actual = client.forward(norm, x, **arguments).arrays
        expected = local.forward(norm, x, **arguments).arrays
        assert actual.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_allclose(actual[name], array, rtol=2e-3, atol=1e-3, strict=True)


def test_errors_name_their_cause(client):
    x = noise(2, 6, 5)
    with pytest.raises(ValueError, match="norm.groups is 4") as refusal:
        client.group_norm(x, 4)
    assert refusal.value.request_id
    for error, text, call in [
        (TypeError, "x is complex64", lambda: client.group_norm(x.astype(np.complex64), 2)),
        (ValueError, "normalized_shape is", lambda: client.layer_norm(x, 6)),
        (ValueError, "running_mean and running_var", lambda: client.batch_norm(x, None, None)),
        (ValueError, "expected one of batch", lambda: client.forward(normd.Norm("grope"), x)),
        (TypeError, "takes no weight", lambda: client.forward(normd.Norm("layer"), x, weight=x)),
        (ValueError, "out for y is", lambda: client.group_norm(x, 2, out=x[0])),
    ]:
        with pytest.raises(error, match=text):
            call()


def test_every_transport_gives_the_same_bytes(client):
    x, norm = noise(4, 8, 40000), normd.Norm("group", groups=2, activation="silu")
    expected = client.forward(norm, x).y
    with client.upload(x) as held, client.forward(norm, held, keep=["y"]).handles["y"] as kept:
        np.testing.assert_array_equal(client.download(kept), expected)
        np.testing.assert_array_equal(
            client.backward(norm, held, kept).dx, client.backward(norm, x, expected).dx
        )
    with client.shared_memory(2 * x.nbytes) as memory, client.stream() as stream:
        shared, y = memory.array(x.shape), memory.array(x.shape)
        shared[...] = x
        # A stream takes no message of this size, so the tensors did not travel in one.
        assert stream.forward(norm, shared, out={"y": y}).result().y is y
        np.testing.assert_array_equal(y, expected)
        client.forward(norm, shared[:, :, ::2], out={"y": y[:, :, ::2]})
        np.testing.assert_array_equal(y[:, :, 1::2], expected[:, :, 1::2])
    assert not [name for name in os.listdir("/dev/shm") if memory.name in name]


def test_a_stream_answers_each_call_by_itself(client):
    inputs = [noise(1, 6, 1 + i % 9) for i in range(700)]
    with client.stream() as stream:
        bad = stream.group_norm(inputs[0], 4)
        futures = [stream.group_norm(x, 2) for x in inputs]
    assert isinstance(bad.exception(0), normd.InvalidArgumentError)
    for x, future in zip(inputs, futures, strict=True):
        close(future.result(0), by_torch("group_norm", x, 2), 1e-4)
    with pytest.raises(normd.Error, match="closed"):
        stream.group_norm(inputs[0], 2)


def test_asyncio(server):
    x = noise(2, 6, 5)

    async def main():
        async with normd.AsyncClient([f"127.0.0.1:{free_port()}", server.address]) as spread:
            ys = await asyncio.gather(*(spread.group_norm(x, 2) for _ in range(20)))
        async with (
            normd.AsyncClient(server.address) as client,
            await client.upload(x) as held,
            client.stream() as stream,
        ):
            ys += await asyncio.gather(*(stream.group_norm(held, 2) for _ in range(600)))

            def rank(number):
                return client.forward(normd.Norm("batch"), x, sync=normd.Sync("cancel", number, 3))

            first, second = (asyncio.create_task(rank(number)) for number in (0, 1))
            await asyncio.sleep(1)
            first.cancel()
            with pytest.raises(normd.Error, match="rank 0 dropped out"):
                await second
        return ys

    close(asyncio.run(main()), [by_torch("group_norm", x, 2)] * 620)


def test_a_call_takes_its_own_time_limit_and_id(server):
    x, lonely = noise(2, 6, 5), normd.Sync("lonely", 0, 2)
    with normd.Client(server.address, timeout=None) as client, client.stream() as stream:
        with pytest.raises(normd.Error, match="DEADLINE_EXCEEDED"):
            client.forward(normd.Norm("batch"), x, sync=lonely, timeout=0.3)
        late = stream.forward(normd.Norm("batch"), x, sync=lonely, timeout=0.3)
        assert late.exception(20).code == "DEADLINE_EXCEEDED"
        with pytest.raises(normd.Error) as refusal:
            client.group_norm(x, 4, request_id="job-7/step-2")
        assert refusal.value.request_id == "job-7/step-2"
        assert eventually(lambda: "job-7/step-2" in server.log())
        for error, text, call in [
            (ValueError, "timeout is 0", lambda: client.group_norm(x, 2, timeout=0)),
            (ValueError, "request_id must", lambda: client.group_norm(x, 2, request_id="a b")),
            (TypeError, "no request_id", lambda: stream.group_norm(x, 2, request_id="a")),
        ]:
            with pytest.raises(error, match=text):
                call()
    close(normd.Local().group_norm(x, 2, timeout=1, request_id="a"), by_torch("group_norm", x, 2))


def test_a_call_that_is_sent_later_has_the_values_of_when_it_was_made(server):
    async def main(x):
        async with normd.AsyncClient(server.address) as client:
            pending = client.group_norm(x, 2)
            x[...] = 0
            return await pending

    for x in (noise(2, 6, 5), noise(2, 6, 200_000)):
        close(asyncio.run(main(x.copy())), by_torch("group_norm", x, 2))


def test_the_version_is_the_distributions_and_the_servers(client):
    assert normd.__version__ == importlib.metadata.version("normd") == client.info().version


def test_only_calls_without_state_move_to_another_server(server):
    with normd.Client([f"127.0.0.1:{free_port()}", server.address], retries=0) as client:
        for _ in range(4):
            close(client.layer_norm([1.0, 5.0], 2, eps=0), [-1, 1])
        with pytest.raises(normd.Error, match="UNAVAILABLE"):
            client.forward(normd.Norm("layer"), noise(2), keep=["y"])


def test_tls_and_tokens(certificate):
    cert, key = certificate / "tls.crt", certificate / "tls.key"
    flags = [
        "--tls-cert",
        cert,
        "--tls-key",
        key,
        "--tls-client-ca",
        cert,
        "--token-file",
        certificate / "tokens",
    ]
    tls = normd.Tls(cert, cert, key, "localhost")
    with start_server(*flags) as server:
        with normd.Client(server.address, tls=tls, token="open-sesame-please") as client:
            close(client.layer_norm([1.0, 5.0], 2, eps=0), [-1, 1])
        with (
            normd.Client(server.address, tls=tls) as client,
            pytest.raises(normd.Error, match="UNAUTHENTICATED"),
        ):
            client.info()


def test_a_delete_that_frees_nothing_is_reported(server, recwarn):
    with normd.Client(server.address) as client:
        with client.upload(noise(4)) as held:
            held.delete()
        assert not recwarn
        with (
            pytest.warns(RuntimeWarning, match="was not deleted"),
            client.upload(noise(4)) as held,
        ):
            client._ask("Delete", handle=held.id)
