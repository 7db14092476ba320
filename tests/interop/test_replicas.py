"""Three replicas, behind the proxies' shipped configurations and in a client's own list."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import normd
import numpy as np
import pytest
from conftest import BUILD, ROOT, eventually, free_port, needs, output_of, running, start_server
from test_sharing import metric

X = np.array([1, 5], np.float32)
SAMPLE = ["--sample", "1x16x64", "--kind", "instance"]


@pytest.fixture(scope="module")
def replicas():
    with contextlib.ExitStack() as stack:
        flags = ["--device", "cpu", "--host-memory", "256MiB", "--sync-timeout", 10]
        yield [stack.enter_context(start_server(*flags)) for _ in range(3)]


def served(replicas):
    return np.array([metric(one, "normd_request_duration_seconds_count") for one in replicas])


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=needs(name)) for name in ("nginx", "haproxy")]
)
def proxy(request, replicas, tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("proxy"), f"127.0.0.1:{free_port()}"
    (shipped,) = ROOT.glob(f"deploy/proxies/{request.param}.*")
    text = shipped.read_text().replace("127.0.0.1:50050", address)
    for number, replica in enumerate(replicas, 1):
        text = text.replace(f"10.0.0.{number}:50051", replica.address)
        text = text.replace("port 9464", f"port {replica.metrics.partition(':')[2]}", 1)
    command = ["haproxy", "-f", folder / "config"]
    if request.param == "nginx":
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {folder};" for kind in kinds)
        text = f"daemon off; pid {folder}/pid; events {{}} http {{access_log off; {paths} {text}}}"
        command = ["nginx", "-e", "stderr", "-c", folder / "config"]
    (folder / "config").write_text(text)
    with running(*command) as (process, log):
        health = [BUILD / "bin/normctl", "health", "--server", address]
        eventually(
            lambda: process.poll() or not subprocess.run(health, capture_output=True).returncode
        )
        # By then HAProxy has checked each replica once.
        time.sleep(2.5 * (request.param == "haproxy"))
        assert process.poll() is None, log()
        assert "DOWN" not in log()
        yield address


def test_calls_without_state_reach_every_replica(proxy, replicas):
    before = served(replicas)
    with normd.Client(proxy) as client:
        for _ in range(60):
            assert client.layer_norm(X, 2, eps=12).tolist() == [-0.5, 0.5]
    assert all(served(replicas) > before)


@pytest.mark.parametrize("connections", [0, 4])
def test_large_calls(proxy, connections):
    with normd.Client(proxy, connections=connections) as client:
        y = client.layer_norm(np.tile(X, (2 << 20, 1)), 2, eps=12)
    assert np.array_equal(y, np.tile([-0.5, 0.5], (2 << 20, 1)))


def test_a_handle_serves_every_client_with_its_affinity(proxy, replicas):
    before = served(replicas)
    for job in range(20):
        with (
            normd.Client(proxy, affinity=f"job-{job}") as owner,
            normd.Client(proxy, affinity=f"job-{job}") as other,
            owner.upload(X) as held,
        ):
            assert other.layer_norm(held, 2, eps=12).tolist() == [-0.5, 0.5]
            assert other.download(held).tolist() == [1, 5]
    assert np.count_nonzero(served(replicas) - before) > 1
    assert [metric(one, "normd_handles") for one in replicas] == [0, 0, 0]
    for transport in ("handle", "stream", "chunked"):
        flags = ["--transport", transport, "--callers", 4, "--verify", "--seconds", 0.2]
        printed = output_of(BUILD / "bin/normctl", "bench", "--server", proxy, *SAMPLE, *flags)
        assert " 0 wrong" in printed


def test_ranks_in_two_languages_meet(proxy):
    def run_rank(rank):
        if rank < 2:
            with normd.Client(proxy) as client:
                sync = normd.Sync("net", rank, 4)
                return client.forward(normd.Norm("batch"), np.ones((2, 3), "f"), sync=sync).y.shape
        flags = ["--sync-group", "net", "--sync-size", 4, "--sync-rank", rank, "--server", proxy]
        return output_of(
            BUILD / "bin/normctl", "forward", "--sample", "2x3", "--kind", "batch", *flags
        )

    with ThreadPoolExecutor(4) as ranks:
        results = list(ranks.map(run_rank, range(4)))
    assert results[:2] == [(2, 3)] * 2


@contextlib.contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        # Its other threads go on serving until one of them has taken the signal.
        os.waitid(os.P_PID, server.process.pid, os.WSTOPPED)
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_a_frozen_replica_is_dropped_and_later_taken_back(replicas):
    """Each call that meets it waits for the pings, and then is tried elsewhere."""
    addresses = ",".join(one.address for one in replicas)
    load = ["--server", addresses, *SAMPLE, "--rate", 100, "--seconds", 90, "--timeout", 30]
    with (
        normd.Client(addresses, timeout=30) as client,
        running(BUILD / "bin/normctl", "bench", *load) as (other, _),
    ):
        before = served(replicas)
        eventually(lambda: all(served(replicas) > before + 5))
        for _ in range(3):
            client.layer_norm(X, 2)
        with frozen(replicas[0]):
            for _ in range(3):
                client.layer_norm(X, 2)
            for _ in range(9):
                assert client.layer_norm(X, 2, eps=12, timeout=3).tolist() == [-0.5, 0.5]
            before = served(replicas[1:])
            eventually(lambda: all(served(replicas[1:]) > before + 100), 15)
        before = served(replicas)[0]
        eventually(lambda: served(replicas)[0] > before + 10, 20)
        assert other.poll() is None


def test_a_frozen_replica_costs_one_call_whose_deadline_comes_before_the_pings(replicas):
    addresses, failures = ",".join(one.address for one in replicas), []
    with normd.Client(addresses, timeout=2) as client:
        with frozen(replicas[0]):
            for _ in range(12):
                try:
                    client.layer_norm(X, 2)
                except normd.Error as error:
                    failures.append(error.code)
        before = served(replicas)[0]
        eventually(lambda: client.layer_norm(X, 2).size and served(replicas)[0] > before + 2, 20)
    assert failures == ["DEADLINE_EXCEEDED"]


def test_channel_options_replace_our_own(replicas):
    options = {"grpc.max_receive_message_length": 8}
    with (
        normd.Client(replicas[0].address, channel_options=options) as client,
        pytest.raises(normd.Error, match="larger than max"),
    ):
        client.layer_norm(X, 2)


def test_asyncio_goes_on_while_a_name_is_looked_up(replicas, monkeypatch):
    threads, look_up = [], socket.getaddrinfo

    def recorded(*arguments):
        threads.append(threading.current_thread())
        return look_up(*arguments)

    async def keep_y():
        async with normd.AsyncClient(f"dns:///{replicas[0].address}") as client:
            result = await client.forward(normd.Norm("layer", epsilon=12), X, keep=["y"])
            return await client.download(result.handles["y"])

    monkeypatch.setattr(socket, "getaddrinfo", recorded)
    assert asyncio.run(keep_y()).tolist() == [-0.5, 0.5]
    assert threads
    assert threading.main_thread() not in threads


@needs("unshare")
def test_both_clients_hash_a_names_addresses_as_the_proto_says(tmp_path, certificate):
    """A mount namespace of its own lets the test say what the name lists."""
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are not allowed here")
    hosts = tmp_path / "hosts"
    hosts.touch()
    script = 'mount --bind "$0" /etc/hosts && exec "$@"'
    program = [sys.executable, Path(__file__).with_name("named_replicas.py"), certificate]
    output_of("unshare", "-rm", "sh", "-c", script, hosts, *program)
