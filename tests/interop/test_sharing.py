"""A server that several identities share, beside callers that misbehave."""

import contextlib
import json
import queue
import re
import signal
import socket
import time
import urllib.request

import grpc
import misbehaving
import normd
import numpy as np
import pytest
from conftest import BUILD, eventually, output_of, start_server
from misbehaving import MIB, SERVICE

X = np.array([1, 2, 3, 4], np.float32)
Y = (X - X.mean()) / np.sqrt(X.var() + 1e-5)
A = [("authorization", "Bearer the-token-of-team-a")]
# In a bundle, bin/normd is only a script that starts the program.
PROGRAM = BUILD / ("libexec/normd" if (BUILD / "libexec").exists() else "bin/normd")
OLD_GRPC = "libgrpc++.so.1.51" in output_of("ldd", PROGRAM)


@pytest.fixture
def start(tmp_path):
    (tmp_path / "tokens").write_text("a the-token-of-team-a\nb the-token-of-team-b\n")
    with contextlib.ExitStack() as stack:

        def start(*flags):
            own = ["--token-file", tmp_path / "tokens", "--health-listen", "127.0.0.1:0"]
            server = stack.enter_context(start_server("--device", "cpu", *own, *flags))
            health = re.search(r'health at ([^\s"]+)', server.log())[1]
            server.target = misbehaving.Target(
                server.address,
                health,
                server.metrics,
                "the-token-of-team-a",
                BUILD / "proto/normd.binpb",
            )
            return server

        yield start


def metric(server, series):
    page = urllib.request.urlopen(f"http://{server.metrics}/metrics", timeout=5).read().decode()
    found = re.search(rf"^{re.escape(series)} (\S+)$", page, re.M)
    return float(found[1]) if found else 0


def peak_bytes(server):
    with open(f"/proc/{server.process.pid}/status") as status:
        return int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]) << 10


def b_is_served(server, with_uploads=True):
    """The time limit is far under those that used to free the server, and is no benchmark."""
    with normd.Client(server.address, token="the-token-of-team-b", timeout=10, retries=0) as client:
        for _ in range(10):
            np.testing.assert_allclose(client.layer_norm(X, 4), Y, rtol=1e-5)
        assert client.layer_norm(np.ones((256, 4096), np.float32), 4096).max() == 0
        if with_uploads:
            np.testing.assert_array_equal(client.download(client.upload(X)), X)
    assert metric(server, "normd_ready") == 1


@pytest.mark.parametrize("name", misbehaving.WITHOUT_A_TOKEN)
def test_a_caller_without_a_token_costs_little_and_disturbs_nobody(start, name):
    server = start("--max-connections", 256, "--grpc-memory", "1GiB")
    b_is_served(server)
    before = peak_bytes(server)
    with misbehaving.WITHOUT_A_TOKEN[name](server.target):
        time.sleep(1)
        b_is_served(server)
        with grpc.insecure_channel(server.target.health) as probes:
            assert (
                probes.unary_unary(misbehaving.CHECK)(b"\n\x08liveness", timeout=10) == b"\x08\x01"
            )
    # Most of this is the burst of calls that gRPC takes in before the server can refuse them.
    assert peak_bytes(server) - before < 512 * MIB


@pytest.mark.parametrize("name", misbehaving.WITH_A_TOKEN)
def test_one_identity_stays_within_its_share(start, name):
    server = start("--identity-share", 0.5, "--max-resident-bytes", "256MiB")
    with misbehaving.WITH_A_TOKEN[name](server.target):
        time.sleep(0.5)
        b_is_served(server)
        assert metric(server, "normd_streams") <= 128 + 1
        assert (
            metric(server, 'normd_identity_held_bytes{identity="a",memory="resident"}') <= 128 * MIB
        )
    eventually(
        lambda: metric(server, "normd_queued_bytes") + metric(server, "normd_streams") == 0, 10
    )


def test_stalled_calls_hold_up_no_other_identity_even_without_a_share(start):
    server = start()
    with misbehaving.WITH_A_TOKEN["160 connections with calls of headers alone"](server.target):
        eventually(lambda: metric(server, "normd_waiting_calls") > 100)
        b_is_served(server)
        assert metric(server, "normd_waiting_calls") > 50


@pytest.mark.skipif(not OLD_GRPC, reason="this gRPC gives all peers of a Unix socket one name")
def test_a_flood_of_connections_does_not_put_the_thread_that_accepts_to_sleep(start):
    """That thread also enforces time limits. At 2 ms each, these would take it 6 s."""
    server = start()

    def flood():
        return misbehaving.open_calls(server.address, misbehaving.CHECK, 100)

    with flood():
        eventually(lambda: flood().close() or metric(server, "normd_closed_connections_total") > 0)
    server.process.send_signal(signal.SIGSTOP)
    try:
        for _ in range(3000):
            flood().close()
    finally:
        server.process.send_signal(signal.SIGCONT)
    with normd.Client(server.address, token="the-token-of-team-b", timeout=4) as client:
        assert client.layer_norm(X, 4) == pytest.approx(Y)


def test_slots_are_counted_by_connection_on_a_unix_socket(start, tmp_path):
    server = start("--listen", f"unix:{tmp_path}/normd.sock")
    with misbehaving.WITH_A_TOKEN["8 paused uploads on one connection"](server.target):
        eventually(lambda: metric(server, "normd_streams") == 8)
        with normd.Client(server.address, token="the-token-of-team-a", timeout=10) as client:
            np.testing.assert_allclose(client.layer_norm(X, 4), Y, rtol=1e-5)


@pytest.mark.parametrize("with_tls", [False, True])
def test_a_unix_connection_with_a_token_outlasts_idle_ones(start, tmp_path, certificate, with_tls):
    path = f"{tmp_path}/normd.sock"
    tls = ["--tls-cert", certificate / "tls.crt", "--tls-key", certificate / "tls.key"]
    start("--listen", f"unix:{path}", "--max-connections", 32, *tls * with_tls)
    credentials = grpc.ssl_channel_credentials((certificate / "tls.crt").read_bytes())
    with contextlib.ExitStack() as stack:
        channel = stack.enter_context(
            grpc.secure_channel(
                f"unix:{path}", credentials, [("grpc.default_authority", "localhost")]
            )
            if with_tls
            else grpc.insecure_channel(f"unix:{path}")
        )
        messages = queue.Queue()
        stream = channel.stream_stream(SERVICE + "CallStream")(
            iter(messages.get, None), metadata=A, timeout=30
        )
        channel.unary_unary(SERVICE + "GetServerInfo")(b"", metadata=A)
        for _ in range(100):
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect(path)
        time.sleep(0.5)
        messages.put(None)
        assert stream.code() == grpc.StatusCode.OK


@pytest.mark.parametrize("on_unix", [False, True])
@pytest.mark.parametrize(
    ("path", "flag"),
    [
        (misbehaving.CHECK, "the limit for a call without a token"),
        (SERVICE + "Forward", "--max-message-bytes"),
        (SERVICE + "CallStream", "--max-stream-message-bytes"),
    ],
)
def test_a_message_far_past_its_limit_is_cut_off_while_it_arrives(
    start, tmp_path, path, flag, on_unix
):
    server = start("--max-message-bytes", "8MiB", *["--listen", f"unix:{tmp_path}/s"] * on_unix)
    # A current gRPC refuses so large a message by itself, from its first bytes.
    said = f"the message is too long; {flag}" if OLD_GRPC else "larger than max"
    with pytest.raises(grpc.RpcError, match=said):
        server.channel.unary_unary(path)(bytes(1536 * MIB), metadata=A, timeout=60)
    b_is_served(server)


@pytest.mark.parametrize("method", ["Forward", "CallStream"])
def test_a_waiting_call_holds_only_what_it_is_charged(start, method):
    server = start("--large-streams", 1, "--cpu-threads", 1, "--rpc-threads", 1)
    busy = server.channel.unary_unary(SERVICE + "Backward")
    blockers = [
        busy.future(misbehaving.overlapping_request(server.target), metadata=A) for _ in range(20)
    ]
    eventually(lambda: metric(server, "normd_queued_bytes") > 20 * 16384)
    # The rank waits for another that never comes, and the blockers keep it from being gathered.
    x = {"shape": [2, 1], "values": [1, 2]}
    calls = []
    for step in range(40):
        sync = {"group_id": "net", "sequence": step, "size": 2}
        request = server.target.encode(
            "ForwardRequest", norm={"kind": "NORM_KIND_BATCH"}, x=x, sync=sync
        )
        request += b"\xf8\x07\x01" * 666_000
        if method == "CallStream":
            request = nested(1, nested(2, request))
        calls.append(server.channel.stream_stream(SERVICE + method)(iter([request]), metadata=A))
        eventually(lambda: metric(server, "normd_queued_bytes") > (20 + len(calls)) * 16384)
    time.sleep(1)
    # Once parsed, each request's unknown fields take 16 MB.
    assert peak_bytes(server) < 300 * MIB + metric(server, "normd_queued_bytes")
    for call in calls + blockers:
        call.cancel()


def nested(field, message):
    size = len(message)
    length = [size >> shift & 127 | 128 for shift in (0, 7, 14)] + [size >> 21]
    return bytes([field << 3 | 2, *length]) + message


def test_use_is_counted_by_identity_and_a_slow_call_is_logged(start):
    server = start("--slow-call", "1us", "--log-format", "json", "--max-handles", 0)
    x = {"shape": [2, 4], "values": [1, 2, 3, 4] * 2}
    request = server.target.encode("ForwardRequest", norm={"kind": "NORM_KIND_LAYER"}, x=x)
    trace = "0af7651916cd43dd8448eb211c80319c"
    headers = [*A, ("traceparent", f"00-{trace}-b7ad6b7169203331-01")]
    reply = server.channel.unary_unary(SERVICE + "Forward")(request, metadata=headers)
    with normd.Client(server.address, token="the-token-of-team-b") as client:
        with pytest.raises(normd.Error, match="--max-handles") as refusal:
            client.upload(X)
        assert refusal.value.retry_after is None

    def of(name, identity):
        return metric(server, f'normd_identity_{name}_total{{identity="{identity}"}}')

    assert [of("calls", "a"), of("refused_calls", "a"), of("refused_calls", "b")] == [1, 0, 1]
    assert [of("received_bytes", "a"), of("sent_bytes", "a")] == [len(request), len(reply)]
    assert of("device_seconds", "a") > of("device_seconds", "b") == 0
    labels = '{kind="layer",method="Forward",size="64KiB"}'
    assert metric(server, f"normd_call_duration_seconds_count{labels}") == 1
    line = json.loads(eventually(lambda: re.search(".*slow call.*", server.log()))[0])
    expected = {"identity": "a", "trace_id": trace, "shape": "[2, 4]", "dtype": "float32"}
    assert expected.items() <= line.items()
    assert line.keys() >= {"plan", "total_ms", "queue_ms", "device_ms"}
