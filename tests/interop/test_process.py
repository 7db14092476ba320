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
from conftest import BUILD, eventually, free_port, output_of, start_server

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
        ("max-stream = 2", "max-stream"),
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
    ],
)
def test_a_bad_variable_is_not_ignored(name, value, cause):
    assert cause in refusal(**{f"NORMD_{name}": value})


def test_sighup_keeps_the_server_up_and_reads_its_files(tmp_path):
    (tmp_path / "tokens").write_text("old")
    with start_server(*SMALL, "--token-file", tmp_path / "tokens") as server:
        (tmp_path / "tokens").write_text("new")
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "reading the token file" in server.log() and "reloaded" in server.log())
        with normd.Client(server.address, token="new") as client:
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
