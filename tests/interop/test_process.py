"""The server as a process: its configuration, signals, descriptors and standard error."""

import contextlib
import fcntl
import os
import re
import resource
import signal
import socket
import subprocess
import time
import urllib.request

import grpc
import misbehaving
import normd
import numpy as np
import pytest
from conftest import BUILD, ROOT, eventually, free_port, output_of, running, start_server

NORMD = BUILD / "bin/normd"
SMALL = ["--device", "cpu", "--host-memory", "64MiB"]


def serves(address):
    with normd.Client(address, timeout=10) as client:
        return client.layer_norm(np.array([1.0, 3.0]), 2, eps=0).tolist() == [-1, 1]


def limits(server):
    page = output_of(BUILD / "bin/normctl", "info", "--json", "--server", server.address)
    return {
        name: float(value)
        for name, value in re.findall(r'"(\w+)": "?([\d.]+)"?,?\n', page)
        if name != "version"
    }


def refusal(*flags, **variables):
    done = subprocess.run(
        [NORMD, *SMALL, *flags],
        capture_output=True,
        text=True,
        timeout=20,
        env=os.environ | variables,
    )
    assert done.returncode != 0
    return done.stderr


@pytest.mark.parametrize("text", ["{}\n", "\ufeff# limits\r\n{}\r\n", "\r{}  # per team\r"])
def test_a_flag_overrides_the_file_and_the_file_the_environment(tmp_path, monkeypatch, text):
    lines = 'max-streams = 2\nmax-handles = 2\nsync-timeout = "250ms"\nmax-queued-bytes = 1.5GiB'
    (tmp_path / "normd.toml").write_bytes(text.format(lines).encode())
    for name in ("MAX_STREAMS", "MAX_HANDLES", "MAX_REGIONS"):
        monkeypatch.setenv(f"NORMD_{name}", "3")
    with start_server(*SMALL, "--config", tmp_path / "normd.toml", "--max-streams", 1) as server:
        found = limits(server)
    assert [found[f"max_{name}"] for name in ("streams", "handles", "regions")] == [1, 2, 3]
    assert [found["sync_timeout_seconds"], found["max_queued_bytes"]] == [0.25, 1.5 * 2**30]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max-stream = 2", "expected max-streams"),
        ("max_streams = 2", '"max_streams" is not a setting; expected max-streams'),
        pytest.param("max-queued-bytes = " + "1" * 100_000, "is not a size", id="a long size"),
        pytest.param(f'listen = "{"a" * 100_000}"', "is not HOST:PORT", id="a long address"),
        ("device = cuda:0,cuda:1", "'device' has several values"),
        ("max-streams = 1\nmax-handles = 1\nmax-streams = 2", "'max-streams' has several values"),
        ("[limits]\nmax-streams = 1", "'limits' is a section"),
        ("m\0a\0x\0", "not UTF-8"),
    ],
)
def test_a_file_that_is_unclear_is_refused(tmp_path, text, cause):
    (tmp_path / "normd.toml").write_text(text)
    assert cause in refusal("--config", tmp_path / "normd.toml")


@pytest.mark.parametrize(
    "flag",
    [
        "--drain-timeout=nan",
        "--drain-timeout=5 parsecs",
        "--host-memory=nan",
        "--identity-share=nan",
        "--identity-share=0",
        "--max-queued-bytes=1024",
        "--max-inflight-bytes=16KiB",
        "--config=absent.toml",
    ],
)
def test_a_value_that_cannot_work_is_refused_at_the_start(flag):
    assert re.search("|".join(flag.split("=")), refusal(flag))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("TOKEN_FILE", "", "it is empty"),
        ("TOKEN_FILE", "absent", "absent"),
        ("MAX_STREAMS", "-1", "--max-streams"),
        ("TOKENS_FILE", "tokens", "expected NORMD_TOKEN_FILE"),
        ("TOKEN_PATH", "tokens", "it sets no flag"),
        ("TLS_CA", "ca.crt", "it sets no flag"),
        ("LISTN", "127.0.0.1:0", "expected NORMD_LISTEN"),
        ("CONFIG", "normd.conf", "expected --config"),
    ],
)
def test_a_bad_variable_is_not_ignored(name, value, cause):
    assert cause in refusal(**{f"NORMD_{name}": value})


def test_the_log_names_each_variable_that_sets_nothing(monkeypatch):
    names = ["NORMD_COLOUR", "NORMD_PORT", "NORMD_SERVICE_HOST", "NORMD_TOKEN"]
    for name in names:
        monkeypatch.setenv(name, "a-secret-value")
    with start_server(*SMALL) as server:
        assert all(re.search(rf"sets no flag.*{name}\b", server.log()) for name in names)
        assert "a-secret-value" not in server.log()


def test_a_leading_zero_does_not_make_a_number_octal(tmp_path, monkeypatch):
    (tmp_path / "normd.toml").write_text("max-streams = 010")
    monkeypatch.setenv("NORMD_MAX_HANDLES", "011")
    with start_server(*SMALL, "--config", tmp_path / "normd.toml", "--max-regions", "09") as server:
        found = limits(server)
    assert [found[f"max_{name}"] for name in ("streams", "handles", "regions")] == [10, 11, 9]


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_images_addresses_give_way_to_a_setting(tmp_path, monkeypatch, source):
    image = (ROOT / "deploy/Dockerfile").read_text()
    assert 'ENTRYPOINT ["normd"]' in image
    monkeypatch.setenv(*re.search(r"(NORMD_LISTEN)=(\S+)", image).groups())
    (tmp_path / "normd.toml").write_text('listen = "127.0.0.1:0"' * (source == "file"))
    if source == "variable":
        monkeypatch.setenv("NORMD_LISTEN", "127.0.0.1:0")
    flags = ["--config", tmp_path / "normd.toml", "--metrics-listen", "127.0.0.1:0"]
    with running(NORMD, *SMALL, *flags) as (_, log):
        assert eventually(lambda: re.search(r"listening on (\S+):", log()))[1] == "127.0.0.1"


KEPT, WITHDRAWN = "the-token-that-stays", "the-token-that-leaves"


@pytest.mark.parametrize(
    "text",
    [
        f"a {KEPT}\n",
        f"a {KEPT}\n# b {WITHDRAWN}\n",
        f"a {KEPT}\n// b {WITHDRAWN}\n",
        f"a {KEPT}\nb\n",
        f"# a {KEPT}\n# b {WITHDRAWN}\n",
        "",
        None,
    ],
)
def test_a_token_that_leaves_the_file_stops_working_on_open_streams_too(tmp_path, text):
    file, x = tmp_path / "tokens", np.ones(2)
    file.write_text(f"a {KEPT}\nb {WITHDRAWN}\n")
    with start_server(*SMALL, "--token-file", file) as server, contextlib.ExitStack() as stack:
        clients = [normd.Client(server.address, token=one) for one in (KEPT, WITHDRAWN)]
        streams = [stack.enter_context(stack.enter_context(one).stream()) for one in clients]

        def code_of(call):
            try:
                call()
            except normd.Error as error:
                return error.code

        def code_on(stream):
            return code_of(lambda: stream.layer_norm(x, 2).result())

        assert [code_on(stream) for stream in streams] == [None, None]
        file.unlink() if text is None else file.write_text(text)
        assert eventually(lambda: code_on(streams[1]), 10) == "UNAUTHENTICATED"
        assert code_of(clients[1].info) == "UNAUTHENTICATED"
        if text and text.startswith("a "):
            assert (code_of(clients[0].info), code_on(streams[0])) == (None, None)
        else:
            assert code_of(clients[0].info) == "UNAUTHENTICATED"


def test_sighup_keeps_the_server_up_and_reads_its_files(tmp_path):
    (tmp_path / "tokens").write_text("the-old-long-token")
    with start_server(*SMALL, "--token-file", tmp_path / "tokens") as server:
        (tmp_path / "tokens").write_text("the-new-long-token")
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "reading the token file" in server.log() and "reloaded" in server.log())
        with normd.Client(server.address, token="the-new-long-token") as client:
            assert client.layer_norm(np.ones(2), 2).tolist() == [0, 0]


def test_metrics_are_served_over_ipv6():
    with socket.socket(socket.AF_INET6) as probe:
        try:
            probe.bind(("::1", 0))
        except OSError:
            assert "the address is not this machine's" in refusal("--metrics-listen", "[::1]:0")
            return
    with start_server(*SMALL, "--metrics-listen", "[::1]:0", "--listen", "[::1]:0") as server:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert serves(server.address)
        page = direct.open(f"http://{server.metrics}/metrics").read().decode()
        assert 'normd_connections{state="authenticated"} 1' in page


def test_a_quiet_stream_may_send_keep_alive_pings(server):
    options = [("grpc.keepalive_time_ms", 600), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(server.address, options) as channel:

        def nothing_for_a_while():
            time.sleep(5)
            yield from ()

        assert (
            list(channel.stream_stream(misbehaving.SERVICE + "CallStream")(nothing_for_a_while()))
            == []
        )


@contextlib.contextmanager
def started(*flags, before=(), stderr=subprocess.PIPE):
    address, metrics = (f"127.0.0.1:{free_port()}" for _ in range(2))
    command = [*before, NORMD, *SMALL, "--listen", address, "--metrics-listen", metrics, *flags]
    with subprocess.Popen([str(part) for part in command], stderr=stderr, text=True) as process:
        try:
            output_of(BUILD / "bin/normctl", "health", "--server", address, "--retries", 20)
            yield process, address, metrics
        finally:
            process.kill()


def test_the_server_raises_its_soft_limit_and_stays_under_the_hard_one():
    with started(before=["prlimit", "--nofile=64:256"]) as (process, address, _):
        assert resource.prlimit(process.pid, resource.RLIMIT_NOFILE) == (256, 256)
        with misbehaving.holding(300, lambda: misbehaving.connect(address)):
            assert serves(address)
        assert serves(address)


def test_a_server_that_can_no_longer_accept_exits():
    with started("--stall-timeout", "500ms") as (process, address, _):
        time.sleep(1.5)
        assert process.poll() is None
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (4, 4))
        with misbehaving.connect(address):
            assert process.wait(20) == 1
        assert "accepts connections has made no progress" in process.stderr.read()


def test_a_log_that_nobody_reads_stops_neither_calls_nor_the_exit():
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    with started(stderr=writer) as (process, address, metrics):

        def has_dropped_lines():
            with normd.Client(address, timeout=10) as client:
                for _ in range(10):
                    with pytest.raises(normd.InvalidArgumentError):
                        client.group_norm(np.ones((1, 3, 2)), 2)
            page = urllib.request.urlopen(f"http://{metrics}/metrics").read().decode()
            return "normd_dropped_log_lines_total 0\n" not in page

        eventually(has_dropped_lines)
        assert serves(address)
        process.terminate()
        assert process.wait(20) == 0
    os.close(reader)
    os.close(writer)
