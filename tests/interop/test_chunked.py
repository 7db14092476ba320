"""Large calls in chunks: from the proto alone, and from both clients through a faulty network."""

import asyncio
import contextlib
import os
import pty
import queue
import re
import signal
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import normd
import numpy as np
import pytest
import torch
from conftest import BUILD, POOL, eventually, output_of, start_server
from google.protobuf import message_factory
from proxy import Proxy

MIB = 1 << 20
X = np.random.default_rng(0).standard_normal((6, 64, 16384), np.float32)
NORM = normd.Norm("group", groups=4)
Request, Response = (
    message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"normd.v1.ChunkedCall{part}"))
    for part in ("Request", "Response")
)


def series(server, name):
    page = urllib.request.urlopen(f"http://{server.metrics}/metrics").read().decode()
    return {
        labels: float(value) for labels, value in re.findall(rf"^{name}(\S*) (\S+)$", page, re.M)
    }


def holds_nothing(server):
    return eventually(lambda: series(server, "normd_inflight_bytes") == {"": 0}, 20)


@pytest.fixture(scope="module")
def expected(server):
    with normd.Client(server.address, connections=0) as client:
        return client.forward(NORM, X).y


@pytest.fixture(params=["python", "asyncio", "normctl"])
def call(request, tmp_path):
    """Each client's way to normalize X at an address."""

    def python(address):
        with normd.Client(address) as client:
            return client.forward(NORM, X).y

    async def coroutine(address):
        async with normd.AsyncClient(address) as client:
            return (await client.forward(NORM, X)).y

    def normctl(address):
        np.save(tmp_path / "x.npy", X)
        flags = ["--kind", "group", "--groups", 4, "--server", address, "-o", "y.npy"]
        output_of(BUILD / "bin/normctl", "forward", "x.npy", *flags, cwd=tmp_path)
        return np.load(tmp_path / "y.npy")

    calls = {"python": python, "asyncio": lambda to: asyncio.run(coroutine(to)), "normctl": normctl}
    return calls[request.param]


class Stream:
    """One stream on a connection of its own, with gRPC's default limit on a message."""

    def __init__(self, address, token=None, **start):
        self.channel = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
        stub = self.channel.stream_stream(
            "/normd.v1.NormService/ChunkedCall", Request.SerializeToString, Response.FromString
        )
        self.outbox = queue.SimpleQueue()
        self.outbox.put(Request(**start))
        metadata = [("authorization", f"Bearer {token}")] if token else None
        self.responses = stub(iter(self.outbox.get, None), 60, metadata)
        self.accepted = next(self.responses).accepted

    def finish(self):
        self.outbox.put(None)
        with self.channel:
            return list(self.responses)


def start_message(x):
    norm = {"kind": "NORM_KIND_GROUP", "groups": 4}
    return {"norm": norm, "x": {"dtype": "DATA_TYPE_FLOAT32", "shape": x.shape}}


def test_the_proto_alone_is_enough(server):
    unary = server.call("Forward", norm=start_message(X)["norm"], x=torch.from_numpy(X))
    first = Stream(server.address, forward=start_message(X))
    streams = [first, *(Stream(server.address, join=first.accepted.id) for _ in range(2))]
    data, size = X.tobytes(), min(first.accepted.max_chunk_bytes, 999_999)
    for turn, offset in enumerate(reversed(range(0, len(data), size))):
        chunk = Request(tensor="x", offset=offset, data=data[offset : offset + size])
        streams[turn % 3].outbox.put(chunk)
    with ThreadPoolExecutor(3) as pool:
        received = list(pool.map(Stream.finish, streams))
    assert [list(one[0].forward.y.shape) for one in received] == [list(X.shape)] * 3
    chunks = sorted((chunk for one in received for chunk in one[1:]), key=lambda one: one.offset)
    for name in ("y", "saved_mean", "saved_inv_variance"):
        joined = b"".join(chunk.data for chunk in chunks if chunk.tensor == name)
        assert joined == unary[name].numpy().tobytes()


def test_another_identity_cannot_join(tmp_path):
    (tmp_path / "tokens").write_text("ours our-very-own-token\ntheirs their-very-own-token\n")
    x = X[:1, :4, :64].copy()
    with start_server("--token-file", tmp_path / "tokens") as server:
        first = Stream(server.address, "our-very-own-token", forward=start_message(x))
        for token, code in (("their-very-own-token", "NOT_FOUND"), (None, "UNAUTHENTICATED")):
            with pytest.raises(grpc.RpcError, match=code):
                Stream(server.address, token, join=first.accepted.id)
        first.outbox.put(Request(tensor="x", data=x.tobytes()))
        assert first.finish()[1].tensor == "y"


def test_a_call_uses_four_connections_and_counts_once(call, expected):
    # The delay gives every connection time to join.
    with (
        start_server("--max-message-bytes", "2MiB") as server,
        Proxy([server.address], 0.03) as proxy,
    ):
        np.testing.assert_array_equal(call(proxy.address), expected)
        assert [min(ways) > MIB for ways in proxy.carried] == [True] * 4
        counted = series(server, "normd_requests_total")
        assert counted == {'{code="OK",kind="group",method="Forward"}': 1}


@pytest.mark.parametrize("way", [0, 1], ids=["sending", "receiving"])
@pytest.mark.parametrize("connection", [0, 2])
def test_a_call_whose_connection_is_cut_is_tried_again(call, server, expected, connection, way):
    with Proxy([server.address], 0.03) as proxy:
        proxy.should_cut = lambda one: one == connection and proxy.carried[one][way] > MIB // 2
        np.testing.assert_array_equal(call(proxy.address), expected)
        assert len(proxy.carried) > 4
    assert holds_nothing(server)


def test_behind_a_balancer_a_call_uses_the_connections_that_reach_its_replica(
    call, server, second_server, expected
):
    with Proxy([server.address, second_server.address], 0.03) as proxy:
        np.testing.assert_array_equal(call(proxy.address), expected)
        used = [ways[0] > MIB for ways in proxy.carried]
        assert used == [True, False, True, False]


def test_a_call_to_a_list_of_replicas_stays_on_one(call, server, second_server, expected):
    with Proxy([server.address], 0.03) as one, Proxy([second_server.address], 0.03) as other:
        np.testing.assert_array_equal(call(f"{one.address},{other.address}"), expected)
        assert sorted([len(one.carried), len(other.carried)]) == [0, 4]


@contextlib.contextmanager
def proxy_with_grpcs_limits(server):
    unary = server.channel.unary_unary("/normd.v1.NormService/Forward")
    chunked = server.channel.stream_stream("/normd.v1.NormService/ChunkedCall")
    methods = {
        "Forward": grpc.unary_unary_rpc_method_handler(lambda request, _: unary(request)),
        "ChunkedCall": grpc.stream_stream_rpc_method_handler(lambda requests, _: chunked(requests)),
    }
    proxy = grpc.server(
        ThreadPoolExecutor(8),
        [grpc.method_handlers_generic_handler("normd.v1.NormService", methods)],
        options=[("grpc.max_send_message_length", 4 * MIB)],
    )
    port = proxy.add_insecure_port("127.0.0.1:0")
    proxy.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        proxy.stop(0)


@pytest.mark.parametrize(("dtype", "mib"), [(np.float32, 4.7), (np.float32, 4), (np.float16, 2.5)])
def test_any_size_passes_a_proxy_that_keeps_grpcs_limit(server, tmp_path, dtype, mib):
    x = np.resize(X, (int(mib * 1024), 1024 // np.dtype(dtype).itemsize)).astype(dtype)
    norm = normd.Norm("layer", output_dtype="float32")
    np.save(tmp_path / "x.npy", x)
    with normd.Client(server.address, connections=0) as direct:
        expected = direct.forward(norm, x).y
    with proxy_with_grpcs_limits(server) as address, normd.Client(address) as client:
        np.testing.assert_array_equal(client.forward(norm, x).y, expected)
        flags = ["--kind", "layer", "--output-dtype", "float32", "--server", address]
        output_of(BUILD / "bin/normctl", "forward", "x.npy", "-o", "y.npy", *flags, cwd=tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected)


INTERRUPTS = """
import normd, numpy, signal, sys
x = numpy.random.default_rng(0).standard_normal((64, 1 << 17), numpy.float32)
client = normd.Client(sys.argv[1], timeout=30)
expected, stopped = client.layer_norm(x, 1 << 17), 0
signal.signal(signal.SIGALRM, signal.default_int_handler)
for step in range(1, 41):
    try:
        signal.setitimer(signal.ITIMER_REAL, step / 2000)
        while True:
            client.layer_norm(x, 1 << 17)
    except KeyboardInterrupt:
        stopped += 1
print(stopped, (client.layer_norm(x, 1 << 17) == expected).all())
"""


def test_ctrl_c_stops_a_call_and_the_client_goes_on_working(server):
    assert output_of(sys.executable, "-c", INTERRUPTS, server.address, timeout=100) == "40 True\n"
    assert holds_nothing(server)


def test_a_cut_call_with_state_fails_and_leaves_the_callers_arrays_alone(server):
    x, mean, variance = X.copy(), np.zeros(64, np.float32), np.ones(64, np.float32)
    with Proxy([server.address], 0.03) as proxy, normd.Client(proxy.address, retries=0) as client:
        proxy.should_cut = lambda _: sum(ways[1] for ways in proxy.carried) > 20 * MIB
        with pytest.raises(normd.Error, match="UNAVAILABLE"):
            client.batch_norm(x, mean, variance, training=True, out=x)
    np.testing.assert_array_equal(x, X)
    assert not mean.any()
    assert holds_nothing(server)


def test_outputs_land_in_out_whatever_its_layout(server):
    with (
        normd.Client(server.address) as client,
        normd.Client(server.address, connections=0) as unary,
    ):
        for x in (X, X.transpose(0, 2, 1), X[:, :, ::2]):
            y, own = unary.group_norm(x, 4), x.copy("K")
            wide = np.zeros((*x.shape, 2), np.float32)
            for out in (np.empty_like(x), np.empty(x.shape, np.float32, "F"), wide[..., 0], own):
                assert client.group_norm(own, 4, out=out) is out
                np.testing.assert_array_equal(out, y)
            assert not wide[..., 1].any()
        with client.forward(NORM, X, keep=["y"]).handles["y"] as kept:
            np.testing.assert_array_equal(client.download(kept), unary.forward(NORM, X).y)
        gradients = [one.backward(NORM, X, X, scale=X[0, :, 0]).arrays for one in (client, unary)]
        np.testing.assert_equal(*gradients)
        batch = normd.Norm("batch")
        np.testing.assert_array_equal(client.moments(batch, X), unary.moments(batch, X))
        with pytest.raises(normd.InvalidArgumentError, match="norm.groups is 5"):
            client.group_norm(X, 5)


def test_a_time_limit_or_a_cancellation_ends_a_call_to_a_frozen_server():
    async def cancelled(address):
        async with normd.AsyncClient(address) as client:
            await asyncio.wait_for(client.forward(NORM, X), 1)

    with start_server() as server, Proxy([server.address]) as proxy:

        def freeze(_):
            if sum(ways[0] for ways in proxy.carried) > 4 * MIB:
                server.process.send_signal(signal.SIGSTOP)

        flags = [
            "--sample",
            "6x64x16384",
            "--kind",
            "rms",
            "--timeout",
            1,
            "--server",
            proxy.address,
        ]
        for error, text, send in [
            (
                normd.Error,
                "DEADLINE",
                lambda: normd.Client(proxy.address).forward(NORM, X, timeout=1),
            ),
            (asyncio.TimeoutError, None, lambda: asyncio.run(cancelled(proxy.address))),
            (
                AssertionError,
                "DEADLINE",
                lambda: output_of(BUILD / "bin/normctl", "forward", *flags, timeout=20),
            ),
        ]:
            for ways in proxy.carried:
                ways[0] = 0
            proxy.should_cut = freeze
            try:
                with pytest.raises(error, match=text):
                    send()
            finally:
                proxy.should_cut = lambda _: False
                time.sleep(0.1)
                server.process.send_signal(signal.SIGCONT)
            assert holds_nothing(server)


def test_with_tls_and_a_token(certificate, expected):
    cert, key = certificate / "tls.crt", certificate / "tls.key"
    flags = ["--tls-cert", cert, "--tls-key", key, "--token-file", certificate / "tokens"]
    tls = normd.Tls(cert, server_name="localhost")
    with (
        start_server(*flags) as server,
        Proxy([server.address], 0.03) as proxy,
        normd.Client(proxy.address, tls=tls, token="open-sesame-please") as client,
    ):
        np.testing.assert_array_equal(client.forward(NORM, X).y, expected)
        assert sum(ways[0] > MIB for ways in proxy.carried) > 1


@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 15 << 30, reason="needs 15 GiB"
)
def test_a_tensor_past_2_gib():
    x = np.empty((2052, MIB // 4), np.float32)
    x[...] = X[0, :16].reshape(-1)
    x[-1] = x[-1, ::-1]
    pools = ["--host-memory", "4500MiB", "--device-memory", "4500MiB"]
    with start_server(*pools) as server, normd.Client(server.address) as client:
        y = client.layer_norm(x, x.shape[1])
        np.testing.assert_allclose(y[-2:], client.layer_norm(x[-2:], x.shape[1]), atol=1e-5)
    assert all(np.array_equal(row, y[0]) for row in y[:-1])


def test_normctl_shows_progress_only_on_a_terminal(server):
    with Proxy([server.address], 0.15) as proxy:
        command = [BUILD / "bin/normctl", "forward", "--sample", "6x64x16384", "--kind", "rms"]
        command += ["--server", proxy.address]
        assert subprocess.run(command, capture_output=True, check=True).stderr == b""
        ours, theirs = pty.openpty()
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", 0) as terminal:
        while part := terminal.read(4096):
            shown += part
    assert re.search(rb"\rreceived \d+ of 24 MiB", shown)
    assert shown.endswith(b"\r\033[K")
